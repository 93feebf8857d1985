"""Turns a Recipe into an Artifact. Start at `obtain.py`, which finds one or builds it."""
