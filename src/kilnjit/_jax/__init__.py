"""Calls an operator on JAX arrays, through XLA's FFI. Start at call.py, and then read ffi.py."""
