"""Counts what this process has done, for `kilnjit.stats`."""


class Counter:
    """Has no lock, which a fork could leave held. None is needed: Python does not switch threads within `+=`."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, count: int = 1) -> None:
        self.count += count


builds: list[float] = []  # The duration of each build, in seconds.
hits = Counter()
misses = Counter()
loads = Counter()
measurements = Counter()
