"""Loads host code into this process."""
