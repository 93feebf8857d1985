"""The tuner, which serves a candidate only for kinds of call on which it has agreed with the reference.

Start at tuner.py. Its front ends are tune.py for a plain call, and _tune/tuned_op.py for an operator.
"""
