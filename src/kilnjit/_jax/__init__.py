"""Calls an operator with JAX's arrays, through XLA's FFI. Start at call.py, and go on to ffi.py."""
