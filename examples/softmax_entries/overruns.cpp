#include <torch/extension.h>

// Every element is right, but one more is written.
torch::Tensor forward(torch::Tensor x) {
  auto y = x.softmax(1);
  y.data_ptr<float>()[y.numel()] = 0;
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
