#include "rotary.h"

__global__ void rotary_kernel(const float* x, const float* cosines, const float* sines, float* out, int pairs) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < pairs) {
    rotate_pair(x + 2 * i, cosines[i], sines[i], out + 2 * i);
  }
}

void rotary_cuda(const torch::Tensor& x, const torch::Tensor& cosines, const torch::Tensor& sines, torch::Tensor& out) {
  const int pairs = cosines.numel();
  rotary_kernel<<<(pairs + 255) / 256, 256>>>(
      x.data_ptr<float>(), cosines.data_ptr<float>(), sines.data_ptr<float>(), out.data_ptr<float>(), pairs);
}

std::string cuda_file_compiler() { return compiler_name(); }

bool cuda_file_host_code_sees_arch() {
#ifdef __CUDA_ARCH__
  return true;
#else
  return false;
#endif
}
