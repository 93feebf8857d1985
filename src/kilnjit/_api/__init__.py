"""Defines the public functions and classes that load, build and call. `kilnjit/__init__.py` exports them."""
