#include <stdio.h>
#include <stdlib.h>
#include <algorithm>
#include <vector>
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <torch/types.h>
#include <torch/extension.h>

__global__ void relu_pairs_kernel(const __half2* x, __half2* y, int pairs) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < pairs) y[i] = __hmax2(x[i], __float2half2_rn(0.0f));
}

void relu_pairs(torch::Tensor x, torch::Tensor y) {
    if (x.options().dtype() != torch::kHalf) throw std::runtime_error("x must be float16");
    const int pairs = x.numel() / 2;
    relu_pairs_kernel<<<(pairs + 127) / 128, 128>>>(
        reinterpret_cast<const __half2*>(x.data_ptr()), reinterpret_cast<__half2*>(y.data_ptr()), pairs);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("relu_pairs", &relu_pairs, "Writes the ReLU of x to y.");
}
