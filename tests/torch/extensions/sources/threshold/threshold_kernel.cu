#include <torch/extension.h>

__global__ void threshold_kernel(const float* x, float* out, float limit, int64_t n) {
    const int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] > limit ? x[i] : 0.0f;
}

void threshold_on_gpu(const float* x, float* out, float limit, int64_t n) {
    threshold_kernel<<<(n + 255) / 256, 256>>>(x, out, limit, n);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
}
