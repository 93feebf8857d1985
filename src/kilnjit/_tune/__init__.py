"""The tuner. It times candidate implementations, and picks for each call the fastest that is known to be correct.

A candidate is correct for a *kind* (a group of similar calls, see native/core/call_kind.h) if it matched the reference
on calls of that kind. Start at tuner.py. The front ends are tune.py for plain calls and tuned_op.py for operators.
"""
