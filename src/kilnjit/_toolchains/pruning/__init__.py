"""The short route, which compiles only the part of the libraries' headers that can affect a source.

docs/torch.md describes the route, and native/pruner has the program that chooses the part.
"""
