"""Builds for an Ascend NPU with the bisheng compiler, or for the PTO library's CPU simulator with a host compiler."""
