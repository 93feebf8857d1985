#include <torch/extension.h>
#line 1
static int gain = 1;
void set_gain(int value) { gain = value; }
std::tuple<torch::Tensor, int64_t> joined(std::vector<torch::Tensor> parts, torch::Dtype dtype) {
  return {gain * torch::cat(parts).to(dtype), parts[0].storage_offset()};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("set_gain", set_gain, "set_gain");
  m.def("joined", joined, "joined");
}