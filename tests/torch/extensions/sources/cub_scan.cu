#include <torch/types.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cub/cub.cuh>

// Every kernel of this source is instantiated by CUB, from host code.
torch::Tensor prefix_sum(torch::Tensor x) {
    TORCH_CHECK(x.scalar_type() == torch::kInt, "x must be int32");
    auto out = torch::empty_like(x);
    const int n = x.numel();
    const int* from = x.data_ptr<int>();
    int* to = out.data_ptr<int>();
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();

    size_t bytes = 0;
    C10_CUDA_CHECK(cub::DeviceScan::InclusiveSum(nullptr, bytes, from, to, n, stream));
    auto workspace = torch::empty({static_cast<int64_t>(bytes)}, x.options().dtype(torch::kUInt8));
    C10_CUDA_CHECK(cub::DeviceScan::InclusiveSum(workspace.data_ptr(), bytes, from, to, n, stream));
    return out;
}
