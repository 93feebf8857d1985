#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>

__device__ float mish(float x) {
    return x * tanhf(log1pf(expf(x)));
}

__global__ void fused_bias_mish_kernel(float* x, const float* bias, float scale, int size, int features) {
    int idx = blockIdx.x * blockDim.x + threadIdx.x;
    if (idx < size) {
        x[idx] = mish(x[idx] + bias[idx % features]) * scale;
    }
}

torch::Tensor fused_bias_mish_cuda(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, float scale) {
    auto out = torch::matmul(x, weight.t()).contiguous();
    int size = out.numel();

    const int block_size = 256;
    const int num_blocks = (size + block_size - 1) / block_size;
    fused_bias_mish_kernel<<<num_blocks, block_size>>>(
        out.data_ptr<float>(), bias.data_ptr<float>(), scale, size, out.size(1));

    return out;
}
