"""Runs a call in a sandbox, and says which argument it misused. Start at check.py.

Each array lies next to a *guard*, in which any access faults. Other memory that the call must not use holds *poison*.
"""
