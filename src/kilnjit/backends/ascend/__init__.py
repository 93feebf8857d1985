"""Ascend source: through bisheng for an NPU, or through a host compiler for PTO's CPU simulator."""

TYPES = {"float16": "half", "bfloat16": "bfloat16_t"}
