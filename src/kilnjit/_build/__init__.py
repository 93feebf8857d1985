"""Turns a Recipe into an Artifact. Start at `obtain.py`, which finds the artifact in a cache or builds it."""
