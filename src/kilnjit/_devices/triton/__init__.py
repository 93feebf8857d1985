"""Replays, on an Ascend NPU, the kernel launches that Triton-Ascend has dumped to a folder."""
