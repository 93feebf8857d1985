"""C and C++ through g++ or clang++."""

TYPES = {
    "float16": "_Float16",
    "bfloat16": "__bf16",
    "longdouble": "long double",
    "complex64": "std::complex<float>",
    "complex128": "std::complex<double>",
}
