#include <torch/extension.h>
#include <string>

template <typename Body>
__global__ void for_each_kernel(int n, Body body) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) body(i);
}

template <typename Body>
void for_each_index(int n, Body body) {
    for_each_kernel<<<(n + 255) / 256, 256>>>(n, body);
}

torch::Tensor pointwise(torch::Tensor x, const std::string& kind, float amount) {
    auto out = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    const int n = x.numel();
    if (kind == "shift") {
        for_each_index(n, [=] __device__(int i) { to[i] = from[i] + amount; });
    } else if (kind == "clip") {
        auto clip = [amount] __host__ __device__(float value) { return value > amount ? amount : value; };
        for_each_index(n, [=] __device__(int i) { to[i] = clip(from[i]); });
    } else {
        throw std::invalid_argument("unknown kind: " + kind);
    }
    return out;
}
