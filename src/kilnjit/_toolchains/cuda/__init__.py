"""The CUDA back end, which builds and loads kernels and the host code of .cu files."""
