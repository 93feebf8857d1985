#include <torch/extension.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

__device__ inline float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

__global__ void swish_forward_kernel(const float* x, float* y, float beta, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * logistic(beta * x[i]);
}

__global__ void swish_backward_kernel(const float* x, const float* dy, float* dx, float beta, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float s = logistic(beta * x[i]);
        dx[i] = dy[i] * (s + beta * x[i] * s * (1.0f - s));
    }
}

class Swish : public torch::autograd::Function<Swish> {
public:
    static torch::Tensor forward(AutogradContext* ctx, torch::Tensor x, double beta) {
        ctx->save_for_backward({x});
        ctx->saved_data["beta"] = beta;
        auto y = torch::empty_like(x);
        int n = x.numel();
        swish_forward_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), beta, n);
        return y;
    }

    static variable_list backward(AutogradContext* ctx, variable_list grads) {
        auto x = ctx->get_saved_variables()[0];
        auto dy = grads[0].contiguous();
        auto dx = torch::empty_like(x);
        float beta = ctx->saved_data["beta"].toDouble();
        int n = x.numel();
        swish_backward_kernel<<<(n + 255) / 256, 256>>>(
            x.data_ptr<float>(), dy.data_ptr<float>(), dx.data_ptr<float>(), beta, n);
        return {dx, torch::Tensor()};
    }
};

torch::Tensor swish(torch::Tensor x, double beta) { return Swish::apply(x.contiguous(), beta); }
