#include <torch/extension.h>

enum class Weighting { Equal, Exponential };

class RunningMean {
 public:
  RunningMean(int64_t size, Weighting weighting) : mean_(torch::zeros({size})), weighting_(weighting) {}

  RunningMean& update(const torch::Tensor& x) {
    TORCH_CHECK(x.sizes() == mean_.sizes(), "expected shape ", mean_.sizes(), ", but got ", x.sizes());
    torch::NoGradGuard no_grad;
    ++count_;
    mean_.lerp_(x, weighting_ == Weighting::Equal ? 1.0 / count_ : momentum);
    return *this;
  }

  torch::Tensor mean() const { return mean_.clone(); }
  int64_t count() const { return count_; }

  double momentum = 0.5;

 private:
  torch::Tensor mean_;
  Weighting weighting_;
  int64_t count_ = 0;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  py::enum_<Weighting>(m, "Weighting").value("EQUAL", Weighting::Equal).value("EXPONENTIAL", Weighting::Exponential);
  py::class_<RunningMean>(m, "RunningMean", "The mean of the tensors seen so far.")
      .def(py::init<int64_t, Weighting>(), py::arg("size"), py::arg("weighting") = Weighting::Equal)
      .def("update", &RunningMean::update, "Adds one tensor.", py::return_value_policy::reference_internal)
      .def_property_readonly("mean", &RunningMean::mean)
      .def_readwrite("momentum", &RunningMean::momentum)
      .def("__len__", &RunningMean::count)
      .def("__repr__", [](const RunningMean& self) { return c10::str("RunningMean(count=", self.count(), ")"); });
}
