#include <torch/extension.h>

__global__ void negate_kernel(float* x, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = -x[i];
}

void negate_(torch::Tensor x) {
    const int n = x.numel();
    negate_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), n);
}
