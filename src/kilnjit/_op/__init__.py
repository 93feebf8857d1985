"""Turns the declaration that is passed to `kilnjit.op` into rules that the C++ call core follows at each call."""
