"""The schemas of the files that kilnjit stores.

Users keep captures, records, bundles and tuning choices, so files from every release must still open. The schemas are
separate from kilnjit's run-time classes, so that refactoring a class cannot change a file format.
"""
