// In each group below, a function with the same name but another meaning would also compile.
#include <torch/extension.h>

// torch's factories honour requires_grad. ATen's ignore it or refuse it.
torch::Tensor torch_zeros_like(torch::Tensor x) { return torch::zeros_like(x, x.options().requires_grad(true)); }
torch::Tensor aten_zeros_like(torch::Tensor x) { return at::zeros_like(x, x.options().requires_grad(true)); }
torch::Tensor torch_ones(int64_t n) { return torch::ones({n}, torch::requires_grad()); }
torch::Tensor aten_ones(int64_t n) { return at::ones({n}, at::TensorOptions().requires_grad(true)); }

// Here the factory's name appears only after token pasting.
#define LIKE(kind, x) torch::kind##_like(x, x.options().requires_grad(true))
torch::Tensor pasted_ones_like(torch::Tensor x) { return LIKE(ones, x); }

// torch::tensor makes int64 from ints, and at::tensor makes int32.
std::vector<torch::Tensor> from_literals() {
  return {torch::tensor({1, 2, 3}), at::tensor({1, 2, 3}), torch::tensor({1.5, 2.5}), at::tensor({1.5, 2.5})};
}

// A bool, an int, a list and a dtype each choose another overload.
std::vector<torch::Tensor> reductions(torch::Tensor x) {
  return {x.sum(), x.sum(0), x.sum(at::IntArrayRef{0, 1}, true), x.sum(torch::kFloat64), x.var(false), x.var(0), std::get<1>(x.max(1))};
}

std::vector<torch::Tensor> scalar_overloads(torch::Tensor x) {
  return {torch::pow(x, 2), torch::pow(2, x), torch::full({2}, 7), torch::full({2}, 7.0), torch::where(x > 2, x, 0.0)};
}

// Argument-dependent lookup finds ATen's function, which is a better match than this template.
template <typename T>
T relu(const T& value) {
  return value;
}
torch::Tensor unqualified_relu(torch::Tensor x) { return relu(x); }

// The standard headers that torch includes decide whether this is the abs of an int or of a double.
double unqualified_abs(double value) { return abs(value); }
