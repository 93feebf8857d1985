"""Compiles a source's kernels apart from its host code. docs/architecture.md describes the steps."""
