#include <torch/extension.h>

torch::Tensor forward(torch::Tensor x) {
  auto powers = (x - x.amax(1, true)).exp();
  return powers / powers.sum(1, true);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
