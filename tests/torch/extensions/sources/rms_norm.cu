#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

__device__ __forceinline__ float warp_sum(float value) {
    for (int offset = 16; offset > 0; offset >>= 1) {
        value += __shfl_xor_sync(0xffffffff, value, offset);
    }
    return value;
}

// One warp normalises one row.
template <typename T>
__global__ void rms_norm_kernel(const T* x, const T* weight, T* out, int hidden, float eps) {
    const T* row = x + blockIdx.x * hidden;
    float squares = 0.f;
    for (int i = threadIdx.x; i < hidden; i += 32) {
        const float value = static_cast<float>(row[i]);
        squares += value * value;
    }
    const float scale = rsqrtf(warp_sum(squares) / hidden + eps);
    for (int i = threadIdx.x; i < hidden; i += 32) {
        const float gain = weight ? static_cast<float>(weight[i]) : 1.f;
        out[blockIdx.x * hidden + i] = static_cast<T>(static_cast<float>(row[i]) * scale * gain);
    }
}

torch::Tensor rms_norm(const torch::Tensor& input, const c10::optional<torch::Tensor>& weight, double eps) {
    const at::cuda::OptionalCUDAGuard guard(device_of(input));
    const cudaStream_t stream = at::cuda::getCurrentCUDAStream();
    auto x = input.contiguous();
    auto out = torch::empty_like(x);
    const int hidden = x.size(-1);
    const int rows = x.numel() / hidden;
    AT_DISPATCH_FLOATING_TYPES_AND2(at::ScalarType::Half, at::ScalarType::BFloat16, x.scalar_type(), "rms_norm", [&] {
        const scalar_t* gains = weight.has_value() ? weight->data_ptr<scalar_t>() : nullptr;
        rms_norm_kernel<scalar_t><<<rows, 32, 0, stream>>>(
            x.data_ptr<scalar_t>(), gains, out.data_ptr<scalar_t>(), hidden, static_cast<float>(eps));
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}
