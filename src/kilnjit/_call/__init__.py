"""The Python side of the call core, which is the C++ in native/ that checks and packs arguments.

This package builds call plans, converts values, and writes error messages. Start at plan.py.
"""
