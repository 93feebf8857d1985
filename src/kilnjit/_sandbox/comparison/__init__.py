"""Runs in the tuner's child process: checks each candidate implementation against a reference, and times it."""
