"""Kernels through NVRTC or nvcc, and the host code of .cu files."""

TYPES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
}
