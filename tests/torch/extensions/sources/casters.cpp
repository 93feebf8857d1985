// Without its own caster, each of these types would still compile, and then refuse every argument.
#include <torch/extension.h>

#include <pybind11/functional.h>

torch::Tensor add_optional(torch::Tensor x, std::optional<torch::Tensor> y) { return y ? x + *y : x; }

torch::Tensor join(const std::vector<torch::Tensor>& parts) { return torch::cat(parts); }

at::Scalar echo_scalar(const at::Scalar& value) { return value; }

at::Scalar total(torch::Tensor x) { return x.sum().item(); }

at::ScalarType echo_dtype(at::ScalarType dtype) { return dtype; }

at::Device echo_device(at::Device device) { return device; }

std::vector<int64_t> echo_shape(at::IntArrayRef shape) { return shape.vec(); }

std::map<std::string, int64_t> count_elements(const std::map<std::string, torch::Tensor>& named) {
  std::map<std::string, int64_t> counts;
  for (const auto& [name, tensor] : named) {
    counts[name] = tensor.numel();
  }
  return counts;
}

torch::Tensor twice(const std::function<torch::Tensor(torch::Tensor)>& step, torch::Tensor x) { return step(step(x)); }

torch::Tensor affine(torch::Tensor x, double gain, double offset) { return x * gain + offset; }

std::string kind_of(int64_t) { return "int"; }
std::string kind_of(double) { return "float"; }
std::string kind_of(const torch::Tensor&) { return "tensor"; }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "Functions that take many types.";
  m.def("add_optional", &add_optional, py::arg("x"), py::arg("y") = py::none());
  m.def("join", &join);
  m.def("echo_scalar", &echo_scalar);
  m.def("total", &total);
  m.def("echo_dtype", &echo_dtype);
  m.def("echo_device", &echo_device);
  m.def("echo_shape", &echo_shape);
  m.def("echo_int", [](int value) { return value; });
  m.def("echo_bool", [](bool value) { return value; });
  m.def("echo_float", [](float value) { return value; });
  m.def("echo_string", [](const std::string& value) { return value; });
  m.def("echo_tensor", [](torch::Tensor value) { return value; });
  m.def("undefined_tensor", [] { return torch::Tensor(); });
  m.def("count_elements", &count_elements);
  m.def("twice", &twice);
  m.def("affine", &affine, "Returns x * gain + offset.", py::arg("x"), py::arg("gain") = 2.0, py::kw_only(),
        py::arg("offset") = 0.5);
  m.def("kind_of", py::overload_cast<double>(&kind_of), "For a float.");
  m.def("kind_of", py::overload_cast<int64_t>(&kind_of), "For an int.");
  m.def("kind_of", py::overload_cast<const torch::Tensor&>(&kind_of), "For a tensor.");
}
