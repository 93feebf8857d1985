#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <algorithm>
#include <vector>

extern "C" __global__ void leaky_relu_kernel(const float4* x, float4* out, float slope, int quads) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < quads; i += gridDim.x * blockDim.x) {
        const float4 v = x[i];
        out[i] = make_float4(
            v.x > 0 ? v.x : v.x * slope, v.y > 0 ? v.y : v.y * slope,
            v.z > 0 ? v.z : v.z * slope, v.w > 0 ? v.w : v.w * slope);
    }
}

// Returns the best block size, the blocks that fit on one multiprocessor, and the registers of a thread.
std::vector<int64_t> launch_shape() {
    int min_grid = 0, block = 0, resident = 0;
    cudaFuncAttributes attributes;
    C10_CUDA_CHECK(cudaOccupancyMaxPotentialBlockSize(&min_grid, &block, leaky_relu_kernel, 0, 0));
    C10_CUDA_CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, leaky_relu_kernel, block, 0));
    C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, leaky_relu_kernel));
    return {block, resident, attributes.numRegs};
}

torch::Tensor persistent_leaky_relu(torch::Tensor x, float slope) {
    TORCH_CHECK(x.numel() % 4 == 0, "the size must be a multiple of 4");
    auto out = at::empty_like(x);
    const auto shape = launch_shape();
    int quads = x.numel() / 4;
    const int block = shape[0];
    const int most = shape[1] * at::cuda::getCurrentDeviceProperties()->multiProcessorCount;
    const int grid = std::min(most, (quads + block - 1) / block);

    void* from = x.data_ptr();
    void* to = out.data_ptr();
    void* arguments[] = {&from, &to, &slope, &quads};
    C10_CUDA_CHECK(cudaLaunchKernel(
        (const void*)leaky_relu_kernel, dim3(grid), dim3(block), arguments, 0, at::cuda::getCurrentCUDAStream()));
    return out;
}
