"""Saves a call and runs it in a separate process, the sandbox. Replays, checks and tuning all work this way.

A *manifest* describes a saved call. The call's memory is a list of *regions*, and each array is a *view* of one region.
"""
