// Gives NVRTC the declarations that nvcc includes implicitly in every source. Existing kernels rely on them.
#pragma once

// NVRTC has no __builtin_offsetof. Unlike libcu++'s fallback, this definition is a constant expression.
#define offsetof(type, member) ((::size_t)__INTADDR__(&(((type*)0)->member)))

// Declares functions such as cudaGridDependencySynchronize. The macro silences a warning about internal headers.
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <cuda_device_runtime_api.h>
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
