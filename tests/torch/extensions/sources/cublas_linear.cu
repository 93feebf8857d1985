#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cublas_v2.h>

static __global__ void bias_relu_kernel(float* out, const float* bias, int total, int features) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < total) {
        out[i] = fmaxf(out[i] + __ldg(&bias[i % features]), 0.0f);
    }
}

torch::Tensor linear_relu(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
    const int batch = x.size(0);
    const int in_features = x.size(1);
    const int out_features = weight.size(0);
    auto out = x.new_empty({batch, out_features});

    // cuBLAS is column-major, so this computes the transpose of the result.
    const float one = 1.0f, zero = 0.0f;
    cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
    cublasStatus_t status = cublasSgemm(
        handle, CUBLAS_OP_T, CUBLAS_OP_N, out_features, batch, in_features,
        &one, weight.data_ptr<float>(), in_features, x.data_ptr<float>(), in_features,
        &zero, out.data_ptr<float>(), out_features);
    TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cublasSgemm failed with ", static_cast<int>(status));

    const int total = batch * out_features;
    bias_relu_kernel<<<(total + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        out.data_ptr<float>(), bias.data_ptr<float>(), total, out_features);
    AT_CUDA_CHECK(cudaGetLastError());
    return out;
}
