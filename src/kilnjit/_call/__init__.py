"""The Python side of the call core in native/: call plans, conversions of values, and error messages.

Start at plan.py.
"""
