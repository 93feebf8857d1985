"""Real kernel libraries, unmodified: kernels on demand against the ordinary build, for sm_90 on the same cores."""
