"""What this process has done, for `kilnjit.stats`. These are lists because appending needs no lock."""

builds: list[float] = []  # The seconds that each took.
hits: list[None] = []
misses: list[None] = []
loads: list[None] = []
