"""Files, processes, threads, settings and logging. Nothing here knows about compilers or kernels."""
