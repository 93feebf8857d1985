#include <ATen/ATen.h>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/CUDAContext.h>
#include <optional>
#include <utility>

template <typename scalar_t, typename index_t>
__global__ void segment_sum_kernel(const scalar_t* values, const index_t* ids, scalar_t* sums, int* counts, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    gpuAtomicAdd(&sums[ids[i]], values[i]);
    atomicAdd(&counts[ids[i]], 1);
  }
}

std::pair<at::Tensor, at::Tensor> segment_sum(at::Tensor values, at::Tensor ids, std::optional<int64_t> segments) {
  const int64_t size = segments.has_value() ? *segments : ids.max().item<int64_t>() + 1;
  at::Tensor sums = at::zeros({size}, values.options());
  at::Tensor counts = at::zeros({size}, values.options().dtype(at::kInt));
  const int n = values.numel();
  auto stream = at::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES_AND(at::kHalf, values.scalar_type(), "segment_sum", [&] {
    AT_DISPATCH_INDEX_TYPES(ids.scalar_type(), "segment_sum_ids", [&] {
      segment_sum_kernel<scalar_t, index_t><<<(n + 255) / 256, 256, 0, stream>>>(
          values.const_data_ptr<scalar_t>(),
          ids.const_data_ptr<index_t>(),
          sums.mutable_data_ptr<scalar_t>(),
          counts.mutable_data_ptr<int>(),
          n);
    });
  });
  return {sums, counts};
}
