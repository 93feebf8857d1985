#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__global__ void axpy_half2(float a, const __half2* x, __half2* y, int pairs) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < pairs) {
        y[i] = __hfma2(__float2half2_rn(a), x[i], y[i]);
    }
}

__global__ void axpy_bfloat162(float a, const __nv_bfloat162* x, __nv_bfloat162* y, int pairs) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < pairs) {
        const float2 left = __bfloat1622float2(x[i]);
        const float2 right = __bfloat1622float2(y[i]);
        y[i] = __floats2bfloat162_rn(a * left.x + right.x, a * left.y + right.y);
    }
}

void axpy_(float a, const at::Tensor& x, at::Tensor& y) {
    TORCH_CHECK(x.numel() % 2 == 0, "the length must be even, but is ", x.numel());
    const int pairs = x.numel() / 2;
    const int blocks = (pairs + 127) / 128;
    auto stream = c10::cuda::getCurrentCUDAStream();
    if (x.scalar_type() == at::kHalf) {
        axpy_half2<<<blocks, 128, 0, stream>>>(
            a,
            reinterpret_cast<const __half2*>(x.data_ptr<at::Half>()),
            reinterpret_cast<__half2*>(y.data_ptr<at::Half>()),
            pairs);
    } else if (x.scalar_type() == at::kBFloat16) {
        axpy_bfloat162<<<blocks, 128, 0, stream>>>(
            a, static_cast<const __nv_bfloat162*>(x.data_ptr()), static_cast<__nv_bfloat162*>(y.data_ptr()), pairs);
    } else {
        AT_ERROR("unsupported dtype ", x.scalar_type());
    }
}
