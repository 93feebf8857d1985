#include <torch/extension.h>
#include <cuda_runtime.h>
#include <vector>

constexpr int MAX_TAPS = 16;
__constant__ float c_taps[MAX_TAPS] = {1.0f};
__device__ unsigned int d_launches = 0;

__global__ void filter_kernel(const float* x, float* out, int outputs, int taps) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i == 0) d_launches += 1;
    if (i >= outputs) return;
    float sum = 0.0f;
    for (int k = 0; k < taps; ++k) {
        sum += c_taps[k] * x[i + k];
    }
    out[i] = sum;
}

static int g_taps = 1;

void set_taps(std::vector<float> taps) {
    TORCH_CHECK(taps.size() <= MAX_TAPS, "at most ", MAX_TAPS, " taps fit, but got ", taps.size());
    const cudaError_t status = cudaMemcpyToSymbol(c_taps, taps.data(), taps.size() * sizeof(float));
    TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
    g_taps = taps.size();
}

torch::Tensor apply_filter(torch::Tensor x) {
    const int outputs = x.size(0) - g_taps + 1;
    auto out = torch::zeros({outputs}, x.options());
    filter_kernel<<<(outputs + 127) / 128, 128>>>(x.data_ptr<float>(), out.data_ptr<float>(), outputs, g_taps);
    cudaDeviceSynchronize();
    return out;
}

int64_t launch_count() {
    unsigned int count = 0;
    const cudaError_t status = cudaMemcpyFromSymbol(&count, d_launches, sizeof(count));
    TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
    return count;
}
