#include <torch/extension.h>

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::tensor_list;

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, double gain) {
    ctx->save_for_backward({x});
    ctx->saved_data["gain"] = gain;
    return x.pow(3).mul(gain);
  }

  static tensor_list backward(AutogradContext* ctx, tensor_list grads) {
    const Tensor x = ctx->get_saved_variables()[0];
    const double gain = ctx->saved_data["gain"].toDouble();
    return {grads[0] * x.square() * (3 * gain), Tensor()};
  }
};

static Tensor cube(const Tensor& x, double gain) { return Cube::apply(x, gain); }

static void fill_range(Tensor& out, int64_t start) { out.copy_(torch::arange(start, start + out.numel())); }

static std::tuple<Tensor, int64_t> stack_all(at::TensorList parts, std::optional<int64_t> dim) {
  return {torch::stack(parts, dim.value_or(0)), static_cast<int64_t>(parts.size())};
}

TORCH_LIBRARY(corpus_cube, m) {
  m.def("cube(Tensor x, float gain=1.0) -> Tensor", &cube);
  m.def("fill_range(Tensor(a!) out, int start) -> ()");
  m.def("stack_all", &stack_all);
}

TORCH_LIBRARY_IMPL(corpus_cube, CPU, m) {
  m.impl("fill_range", &fill_range);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("cube", &cube, "Returns gain * x ** 3.");
}
