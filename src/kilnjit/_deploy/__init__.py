"""Builds ahead of time what a run has recorded, and writes bundles."""
