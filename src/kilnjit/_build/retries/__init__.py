"""Decides when and how often to retry a build. A toolchain itself makes only one attempt, and reports what went wrong.

Every reason for a retry is listed below. Retries with a modified recipe:

- `device_link.py`: device code refers to a symbol in another file.
- `missing_symbols.py`: a library cannot be loaded, because a symbol is undefined.
- `../builder.py`: a source was edited while its first binary was being built.
- `../batch.py`: one variant in a batch is broken.

With the same recipe:

- `whole_build.py`: the fallback compiler is needed, a build with trimmed (pruned) torch headers fails, or two object
  files saw different versions of a header.
- `../compilation.py`: an input changed during the compile.
- `../distributed.py`: a worker was lost, or has a different toolchain.

Within one compile's workspace (toolchains call these through `workspace.retries`):

- `stages.py`: one stage needs different flags, libraries or pruning, or a new worker process.
- `glue_repair.py`: a function's glue (its generated binding) does not compile, or the token scan missed a function.
- `binder.py`: the scan guessed the wrong declarations for a function.
- `query_glue.py`: a function or variable hides a type's name, or a struct's initial values cannot be evaluated.
- `optional_parts.py`: optional glue, such as the code that evaluates a default argument, does not compile.
- `debug_names.py`: the scan found no names for a kernel's parameters, so debug information is needed.
"""
