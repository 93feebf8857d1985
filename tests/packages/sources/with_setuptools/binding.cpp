#include <torch/extension.h>

void case_one();

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("doubled", [](const torch::Tensor& x) {
    case_one();
    return x * 2;
  });
}
