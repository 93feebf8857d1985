"""Decides when a build runs again, and how often. A toolchain makes one attempt, and reports what went wrong.

These are all the reasons. With another recipe:

- `device_link.py`: device code refers to another file's.
- `missing_symbols.py`: a library cannot be loaded, because a symbol is undefined.
- `../builder.py`: a source was edited before anything had been built from it.
- `../batch.py`: one variant in a batch is broken.

With the same recipe:

- `whole_build.py`: the first compiler refuses the source, the short route fails, or objects disagree about a header.
- `../compilation.py`: an input changed during the compile.
- `../distributed.py`: a worker was lost, or has another toolchain.

Within one workspace, where toolchains reach them through `workspace.retries`:

- `stages.py`: one stage needs other flags, libraries or pruning, or another worker process.
- `glue_repair.py`: the glue for a function does not compile, or the scan missed a function.
- `binder.py`: the glue tested the wrong declarations.
- `query_glue.py`: a type's name is hidden, or its initial values cannot be probed.
- `optional_parts.py`: a default argument, a declaration's test or a field's probe does not compile.
- `debug_names.py`: a kernel's parameters have no names.
"""
