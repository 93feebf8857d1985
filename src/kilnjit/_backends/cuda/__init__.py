"""Kernels through NVRTC or nvcc, and the host code of .cu files."""
