#include <torch/extension.h>
#include <cuda_runtime.h>

#define BLOCK_SIZE 256

__global__ void hinge_loss_kernel(const float* predictions, const float* targets, float* partial_sums, int size) {
    __shared__ float shared[BLOCK_SIZE];
    int tid = threadIdx.x;
    int idx = blockIdx.x * blockDim.x + tid;

    shared[tid] = idx < size ? fmaxf(0.0f, 1.0f - predictions[idx] * targets[idx]) : 0.0f;
    __syncthreads();

    for (int s = blockDim.x / 2; s > 0; s >>= 1) {
        if (tid < s) {
            shared[tid] += shared[tid + s];
        }
        __syncthreads();
    }
    if (tid == 0) {
        partial_sums[blockIdx.x] = shared[0];
    }
}

torch::Tensor hinge_loss_cuda(torch::Tensor predictions, torch::Tensor targets) {
    TORCH_CHECK(predictions.sizes() == targets.sizes(), "The shapes must match");
    int size = predictions.numel();
    int num_blocks = (size + BLOCK_SIZE - 1) / BLOCK_SIZE;
    auto partial_sums = torch::empty({num_blocks}, predictions.options());

    hinge_loss_kernel<<<num_blocks, BLOCK_SIZE>>>(
        predictions.data_ptr<float>(), targets.data_ptr<float>(), partial_sums.data_ptr<float>(), size);

    return partial_sums.sum() / size;
}
