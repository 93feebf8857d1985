"""Generates the C++ that exposes a source's functions, and reads their signatures back from the binary."""
