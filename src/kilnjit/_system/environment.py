"""Reads `os.environ`, which no other module does. Most code should use a Settings, which holds a snapshot of it."""

import os


def snapshot() -> dict[str, str]:
    return dict(os.environ)


def get(name: str) -> str:
    """Return a variable's value without surrounding spaces, or an empty string if it is not set."""
    return os.environ.get(name, "").strip()
