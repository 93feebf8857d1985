"""Operators: `kilnjit.op` and all that turns its declaration into rules for the call core."""
