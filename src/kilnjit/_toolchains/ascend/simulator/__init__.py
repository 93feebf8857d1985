"""Builds Ascend source for the CPU simulator of PTO, Ascend's tile library."""
