"""The public API for loading, building and calling code. `kilnjit/__init__.py` exports it."""
