"""Runs a call under guards in a sandbox, and says which argument it misused. Start at check.py."""
