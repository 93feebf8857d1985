#include <torch/extension.h>

#include <cuda.h>
#include <cuda_runtime.h>

#include <vector>

namespace {

template <typename scalar_t>
__global__ void max_pool_kernel(
    const torch::PackedTensorAccessor32<scalar_t, 3, torch::RestrictPtrTraits> x,
    torch::PackedTensorAccessor32<scalar_t, 3, torch::RestrictPtrTraits> values,
    torch::PackedTensorAccessor64<int64_t, 3> places,
    int window) {
  const int n = blockIdx.z;
  const int c = blockIdx.y;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= values.size(2)) return;
  int best = i * window;
  for (int k = best + 1; k < (i + 1) * window; ++k) {
    if (x[n][c][k] > x[n][c][best]) best = k;
  }
  values[n][c][i] = x[n][c][best];
  places[n][c][i] = best;
}

}  // namespace

std::vector<torch::Tensor> pool_forward(torch::Tensor x, int window) {
  const auto length = x.size(2) / window;
  auto values = torch::empty({x.size(0), x.size(1), length}, x.options());
  auto places = torch::empty_like(values, values.options().dtype(torch::kLong));
  const dim3 blocks((length + 63) / 64, x.size(1), x.size(0));

  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "pool_forward", ([&] {
    max_pool_kernel<scalar_t><<<blocks, 64>>>(
        x.packed_accessor32<scalar_t, 3, torch::RestrictPtrTraits>(),
        values.packed_accessor32<scalar_t, 3, torch::RestrictPtrTraits>(),
        places.packed_accessor64<int64_t, 3>(),
        window);
  }));
  return {values, places};
}
