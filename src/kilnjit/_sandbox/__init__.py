"""Saves a call, and runs it in another process: for replays, checks and tuning."""
