"""Counts what this process has done, for `kilnjit.stats`."""


class Counter:
    """It has no lock, which a fork could leave held. Python switches no thread within the addition."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, count: int = 1) -> None:
        self.count += count


builds: list[float] = []  # Each item is the duration of a build, in seconds.
hits = Counter()
misses = Counter()
loads = Counter()
measurements = Counter()
