"""Compiles kernels with NVRTC, which runs in worker processes."""
