"""The schemas of the files that kilnjit stores.

Users keep captures, records, bundles and tuning choices, so every released version of those must still open. Each
schema is separate from the classes that the program works with, so a change to such a class changes no file.
"""
