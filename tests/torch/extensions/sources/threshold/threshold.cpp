#include <torch/extension.h>

void threshold_on_gpu(const float* x, float* out, float limit, int64_t n);

torch::Tensor apply_threshold(torch::Tensor x, float limit) {
    auto out = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    const int64_t n = x.numel();
    if (x.is_cuda()) {
        threshold_on_gpu(from, to, limit, n);
        return out;
    }
#pragma omp parallel for
    for (int64_t i = 0; i < n; ++i) to[i] = from[i] > limit ? from[i] : 0.0f;
    return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("apply_threshold", &apply_threshold);
}
