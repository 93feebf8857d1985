"""Calls an operator with JAX's arrays, through XLA's FFI."""
