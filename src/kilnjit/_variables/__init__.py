"""Makes all the binaries of one library use the same variables, or refuses the call. Start at library_state.py.

Each variant of a source is a separate binary, and so starts with its own copy of the source's variables.

- An *instance* is one loaded copy of a binary.
- A variable's *holder* is the instance whose copy is in use. That is normally the first one to be loaded.
- An instance's *meaning* is the options that can change how the source reads, such as macros (`Options.meaning`).
  A variable may have another type or initial value under another meaning, so it is shared only within one.
- A *unit* identifies one source file. Static variables of the same name in different units are unrelated.
"""
