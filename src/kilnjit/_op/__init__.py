"""Turns the arguments of `kilnjit.op`, such as array shapes, into rules that the C++ core follows at each call."""
