#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <quantize.h>
#include <torch/extension.h>

std::tuple<at::Tensor, at::Tensor> quantize_rows(const at::Tensor& x) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  const c10::cuda::CUDAGuard guard(x.device());
  auto codes = torch::empty(x.sizes(), x.options().dtype(torch::kInt8));
  auto scales = torch::empty({x.size(0)}, torch::dtype(torch::kFloat32).device(x.device()));
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "quantize_rows", [&] {
    launch_quantize<scalar_t>(
        x.data_ptr<scalar_t>(),
        codes.data_ptr<int8_t>(),
        scales.data_ptr<float>(),
        x.size(0),
        x.size(1),
        c10::cuda::getCurrentCUDAStream());
  });
  return {codes, scales};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("quantize_rows", &quantize_rows, py::call_guard<py::gil_scoped_release>());
  m.attr("QUANT_MAX") = QUANT_MAX;
}
