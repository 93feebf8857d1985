"""Implements the `kilnjit` command. A subcommand's docstring is its help text."""
