"""The `kilnjit` command. `main.py` puts its subcommands together."""
