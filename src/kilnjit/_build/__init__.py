"""Turns a Recipe (sources and flags) into an Artifact (a binary), from a cache or a compiler. Start at `obtain.py`."""
