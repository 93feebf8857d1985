"""The disk cache. It knows no back end. docs/cache.md describes its layout and its promises."""
