from kilnjit._cli.main import main

main()
