"""The schemas of the files that kilnjit stores.

Users keep saved calls, lists of builds, prebuilt binaries and tuning results, so files from every release must still
open. The schemas are separate from kilnjit's run-time classes, so that refactoring a class cannot change a format.
"""
