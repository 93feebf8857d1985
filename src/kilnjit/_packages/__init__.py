"""Does the compiles of other build systems: `kilnjit cc`, and `kilnjit install` on top of it."""
