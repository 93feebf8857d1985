"""The only module that reads or changes `os.environ`. Most code should use the snapshot from `settings.read()`."""

import os


def snapshot() -> dict[str, str]:
    return dict(os.environ)


def get(name: str) -> str:
    """Return a variable's value without surrounding spaces, or an empty string if it is not set."""
    return os.environ.get(name, "").strip()


def change(name: str, value: str | None) -> None:
    """Set a variable for this process and its later children. A value of None removes it."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
