// RMSNorm and its gradients. One block handles one row.
#include <cuda/std/type_traits>

// Sums are kept in float, unless the elements are doubles.
template <class T>
using Sum = cuda::std::conditional_t<cuda::std::is_same_v<T, double>, double, float>;

template <int BLOCK, class S>
__device__ S block_sum(S value) {
  __shared__ S warp_sums[BLOCK / 32];
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  S total = 0;
  for (int warp = 0; warp < BLOCK / 32; ++warp) total += warp_sums[warp];
  return total;
}

template <class T, int BLOCK = 256>
__global__ void rms_fwd(const T* x, const T* w, T* y, Sum<T>* rstd, int cols, float eps = 1e-6f) {
  using S = Sum<T>;
  const long long start = static_cast<long long>(blockIdx.x) * cols;
  S squares = 0;
  for (int col = threadIdx.x; col < cols; col += BLOCK) squares += S(x[start + col]) * S(x[start + col]);
  const S scale = rsqrt(block_sum<BLOCK>(squares) / cols + eps);
  if (threadIdx.x == 0) rstd[blockIdx.x] = scale;
  for (int col = threadIdx.x; col < cols; col += BLOCK) y[start + col] = T(S(x[start + col]) * scale * S(w[col]));
}

// Every row adds to dw, so dw must start as zeros.
template <class T, int BLOCK = 256>
__global__ void rms_bwd(const T* dy, const T* x, const T* w, const Sum<T>* rstd, T* dx, Sum<T>* dw, int cols) {
  using S = Sum<T>;
  const long long start = static_cast<long long>(blockIdx.x) * cols;
  const S scale = rstd[blockIdx.x];
  S dot = 0;
  for (int col = threadIdx.x; col < cols; col += BLOCK) dot += S(dy[start + col]) * S(w[col]) * S(x[start + col]);
  const S projection = block_sum<BLOCK>(dot) * scale * scale / cols;
  for (int col = threadIdx.x; col < cols; col += BLOCK) {
    const S gradient = S(dy[start + col]);
    const S element = S(x[start + col]);
    dx[start + col] = T(scale * (gradient * S(w[col]) - element * projection));
    atomicAdd(&dw[col], gradient * element * scale);
  }
}
