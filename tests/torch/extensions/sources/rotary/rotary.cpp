#include "rotary.h"

torch::Tensor rotary(torch::Tensor x, torch::Tensor angles) {
  TORCH_CHECK(x.numel() == 2 * angles.numel(), "each pair of values needs one angle");
  auto cosines = angles.cos();
  auto sines = torch::sin(angles);
  auto out = torch::empty_like(x);
  if (x.is_cuda()) {
    rotary_cuda(x, cosines, sines, out);
    return out;
  }
  for (int64_t i = 0; i < angles.numel(); ++i) {
    const float cosine = cosines.data_ptr<float>()[i];
    const float sine = sines.data_ptr<float>()[i];
    rotate_pair(x.data_ptr<float>() + 2 * i, cosine, sine, out.data_ptr<float>() + 2 * i);
  }
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("rotary", &rotary, "Rotates pairs of values (CPU and CUDA)");
  m.def("cpp_file_compiler", &compiler_name);
  m.def("cuda_file_compiler", &cuda_file_compiler);
  m.def("cuda_file_host_code_sees_arch", &cuda_file_host_code_sees_arch);
}
