"""Capturing a call into a folder, and what can be done with one: replay, export and tune."""
