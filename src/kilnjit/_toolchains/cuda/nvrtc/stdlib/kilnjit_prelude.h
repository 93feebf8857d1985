// This supplies what nvcc gives every source without an #include, since real kernels rely on it.
#pragma once

// NVRTC has no __builtin_offsetof, and libcu++'s fallback is not a constant expression. This form is.
#define offsetof(type, member) ((::size_t)__INTADDR__(&(((type*)0)->member)))

// This declares functions such as cudaGridDependencySynchronize.
// The macro quiets a warning about an internal header.
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <cuda_device_runtime_api.h>
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
