"""Runs a call in a sandbox, and reports which argument the call misused. Start at check.py.

Each array lies next to a *guard*, where any access faults. Other memory that the call must not use holds *poison*,
a known filler byte.
"""
