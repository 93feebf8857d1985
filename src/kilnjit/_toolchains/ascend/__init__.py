"""The Ascend back end, which builds with bisheng for an NPU, or with a host compiler for PTO's CPU simulator."""
