"""The *short route*: compile a source without the parts of its libraries' headers that it does not use.

docs/torch.md describes the route, and native/pruner has the program that drops those parts.
"""
