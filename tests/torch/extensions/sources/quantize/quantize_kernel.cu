// This file includes nothing of torch. The binding file passes it plain pointers.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <quantize.h>

namespace cg = cooperative_groups;

static __device__ __forceinline__ int round_to_int(float value) {
  int result;
  asm("cvt.rni.s32.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

template <typename T>
static __global__ void quantize_kernel(const T* x, int8_t* codes, float* scales, int cols) {
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const T* row = x + blockIdx.x * cols;
  float largest = 1e-12f;
  for (int i = warp.thread_rank(); i < cols; i += 32) {
    largest = fmaxf(largest, fabsf(static_cast<float>(row[i])));
  }
  const float scale = cg::reduce(warp, largest, cg::greater<float>()) / QUANT_MAX;
  for (int i = warp.thread_rank(); i < cols; i += 32) {
    codes[blockIdx.x * cols + i] = round_to_int(static_cast<float>(row[i]) / scale);
  }
  if (warp.thread_rank() == 0) scales[blockIdx.x] = scale;
}

template <typename T>
void launch_quantize(const T* x, int8_t* codes, float* scales, int rows, int cols, cudaStream_t stream) {
  quantize_kernel<T><<<rows, 32, 0, stream>>>(x, codes, scales, cols);
}

template void launch_quantize<float>(const float*, int8_t*, float*, int, int, cudaStream_t);
template void launch_quantize<double>(const double*, int8_t*, float*, int, int, cudaStream_t);
