"""Saves a call, and runs it in another process: for replays, checks and tuning.

A *manifest* describes a saved call. Its memory is a list of *regions*, and each array is a *view* of one region.
"""
