"""Devices load binaries, hold memory, launch kernels and time them."""
