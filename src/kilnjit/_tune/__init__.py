"""The tuner. It times the candidates, and gives each call the quickest that has matched the reference on similar calls.

Similar calls form a *kind*, by the rules of native/core/call_kind.h. Start at tuner.py. Its front ends are tune.py for
a plain call, and tuned_op.py for an operator.
"""
