"""The *short route*: compile a source without the parts of its libraries' headers that it does not use.

docs/torch.md describes the route. The program that prunes the headers is in native/pruner.
"""
