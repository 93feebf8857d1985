"""Saves a call, with its binary, sources, inputs and outputs, in a folder."""
