"""The short route, which compiles only the part of torch's headers that a source can reach.

docs/torch.md describes the route, and native/pruner has the program that chooses the part.
"""
