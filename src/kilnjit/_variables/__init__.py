"""Makes a library's binaries share their C++ variables, and refuses a call if they cannot. Start at library_state.py.

Each template instantiation is a separate binary, and so starts with its own copy of the global variables.

- An *instance* is one loaded copy of a binary.
- A variable's *holder* is the instance whose copy of the variable is in use: normally the first instance loaded.
- An instance's *meaning* (`Options.meaning`) is the build options that affect how the source is parsed, such as macros.
  Those options can change a variable's type or initial value, so only instances with equal meanings share variables.
- A *unit* identifies one source file. Static variables of the same name in different units are unrelated.
"""
