"""The only module that reads `os.environ`. Most code should use a Settings, which is a snapshot of it."""

import os


def snapshot() -> dict[str, str]:
    return dict(os.environ)


def get(name: str) -> str:
    """Return a variable's value without surrounding spaces, or an empty string if it is not set."""
    return os.environ.get(name, "").strip()
