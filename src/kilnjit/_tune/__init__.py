"""Measures the candidates of a call, and stores the quickest one that is correct."""
