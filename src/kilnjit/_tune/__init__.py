"""The tuner. It times candidate implementations, and picks for each call the fastest that is known to be correct.

A candidate is correct for a *kind* (a group of similar calls, see native/core/call_kind.h) if its outputs matched a
trusted implementation, the *reference*. Start at tuner.py. tune.py implements `kj.tune`, and tuned_op.py tunes `kj.op`.
"""
