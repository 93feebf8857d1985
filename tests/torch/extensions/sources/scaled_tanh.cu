#include <torch/extension.h>
#include <cuda.h>
#include <cuda_runtime.h>

template <typename scalar_t>
__global__ void scaled_tanh_kernel(const scalar_t* __restrict__ x, scalar_t* __restrict__ out, float scale, int64_t n) {
    const int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) {
        const float value = static_cast<float>(x[i]);
        out[i] = static_cast<scalar_t>(scale * tanhf(value));
    }
}

torch::Tensor scaled_tanh(torch::Tensor x, double scale) {
    TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
    TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
    auto out = torch::zeros_like(x);
    const int64_t n = x.numel();
    const int threads = 256;
    const int blocks = (n + threads - 1) / threads;
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "scaled_tanh", ([&] {
        scaled_tanh_kernel<scalar_t><<<blocks, threads>>>(
            x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), static_cast<float>(scale), n);
    }));
    return out;
}
