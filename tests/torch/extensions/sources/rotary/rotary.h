#pragma once

#include <torch/extension.h>

#include <string>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

HOST_DEVICE void rotate_pair(const float* x, float cosine, float sine, float* out) {
  out[0] = x[0] * cosine - x[1] * sine;
  out[1] = x[0] * sine + x[1] * cosine;
}

// Each file that includes this header gets its own copy, and so its own answer.
static inline std::string compiler_name() {
#ifdef __CUDACC__
  return "nvcc " + std::to_string(__CUDACC_VER_MAJOR__);
#else
  return "host";
#endif
}

void rotary_cuda(const torch::Tensor& x, const torch::Tensor& cosines, const torch::Tensor& sines, torch::Tensor& out);
std::string cuda_file_compiler();
bool cuda_file_host_code_sees_arch();
