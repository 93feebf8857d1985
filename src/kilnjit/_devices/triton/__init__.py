"""Replays the captures that Triton-Ascend makes, on an NPU."""
