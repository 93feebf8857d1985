"""Ascend source: through bisheng for an NPU, or through a host compiler for PTO's CPU simulator."""
