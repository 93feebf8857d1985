"""Counts what this process has done, for `kilnjit.stats`."""


class Counter:
    """Needs no lock, since Python does not switch threads within `+=`. A lock could also deadlock a forked child."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, count: int = 1) -> None:
        self.count += count


builds: list[float] = []  # The duration of each build, in seconds.
hits = Counter()
misses = Counter()
loads = Counter()
measurements = Counter()
