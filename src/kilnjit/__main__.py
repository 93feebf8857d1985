from kilnjit.cli import main

main()
