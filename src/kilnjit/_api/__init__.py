"""The public functions and classes for loading, building and calling. `kilnjit/__init__.py` exports them."""
