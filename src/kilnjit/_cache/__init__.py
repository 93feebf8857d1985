"""The disk cache, which is independent of the back ends. docs/cache.md describes its layout and its guarantees."""
