#include <torch/extension.h>
#include <cfloat>
#include <cub/block/block_reduce.cuh>

struct Larger {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <int THREADS>
__global__ void softmax_kernel(const float* __restrict__ x, float* __restrict__ out, int cols) {
    using Reduce = cub::BlockReduce<float, THREADS>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ float row_max, row_sum;
    x += blockIdx.x * cols;
    out += blockIdx.x * cols;

    float largest = -FLT_MAX;
    for (int i = threadIdx.x; i < cols; i += THREADS) largest = fmaxf(largest, x[i]);
    largest = Reduce(storage).Reduce(largest, Larger());
    if (threadIdx.x == 0) row_max = largest;
    __syncthreads();

    float sum = 0.f;
    for (int i = threadIdx.x; i < cols; i += THREADS) sum += expf(x[i] - row_max);
    sum = Reduce(storage).Sum(sum);
    if (threadIdx.x == 0) row_sum = sum;
    __syncthreads();

    for (int i = threadIdx.x; i < cols; i += THREADS) out[i] = expf(x[i] - row_max) / row_sum;
}

torch::Tensor row_softmax(torch::Tensor x) {
    TORCH_CHECK(x.dim() == 2, "expected a matrix, but got ", x.dim(), " dimensions");
    auto out = torch::empty(x.sizes(), x.options());
    const int rows = x.size(0);
    const int cols = x.size(1);
    if (cols <= 128) {
        softmax_kernel<64><<<rows, 64>>>(x.data_ptr<float>(), out.data_ptr<float>(), cols);
    } else {
        softmax_kernel<256><<<rows, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), cols);
    }
    return out;
}
