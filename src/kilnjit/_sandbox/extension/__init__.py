"""Checks, captures and replays the calls of torch extensions, whose functions kilnjit has not bound itself.

The arguments travel as a pickle, apart from the tensors' memory, which is saved as for any other call.
`loaded.py`, `functions.py`, `source_names.py` and `watching.py` must not import torch, since every check imports them.
"""
