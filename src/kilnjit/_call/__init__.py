"""The Python side of the call core: signatures, call plans, array types, error messages and the CUDA driver."""
