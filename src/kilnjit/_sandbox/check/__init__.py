"""Runs a call in a sandbox process, and reports which argument the call misused. Start at check.py.

Each array lies next to a *guard*, an address range where any access faults. Other memory that the call must not use
holds *poison*, a known filler byte.
"""
