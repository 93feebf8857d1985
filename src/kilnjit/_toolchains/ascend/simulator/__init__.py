"""Builds Ascend source for PTO's CPU simulator."""
