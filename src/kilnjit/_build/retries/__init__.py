"""Decides when a build runs again."""
