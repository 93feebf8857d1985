#include <torch/extension.h>
#include <c10/cuda/CUDAException.h>

template <typename T>
__global__ void reverse_rows_kernel(const T* x, T* out, int cols) {
    extern __shared__ __align__(16) unsigned char shared[];
    T* row = reinterpret_cast<T*>(shared);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) {
        row[i] = x[blockIdx.x * cols + i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < cols; i += blockDim.x) {
        out[blockIdx.x * cols + i] = row[cols - 1 - i];
    }
}

// A launch with more than 48 KB of shared memory fails unless the attribute reached the same kernel.
template <typename T>
void launch_reverse(const torch::Tensor& x, torch::Tensor& out) {
    const int rows = x.size(0);
    const int cols = x.size(1);
    const int bytes = cols * sizeof(T);
    auto kernel = reverse_rows_kernel<T>;
    C10_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    kernel<<<rows, 512, bytes>>>(x.data_ptr<T>(), out.data_ptr<T>(), cols);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}

torch::Tensor reverse_rows(torch::Tensor x) {
    auto out = torch::empty_like(x);
    AT_DISPATCH_ALL_TYPES(x.scalar_type(), "reverse_rows", [&] { launch_reverse<scalar_t>(x, out); });
    return out;
}
