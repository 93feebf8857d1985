#include <new>
#include <stdexcept>
#include <string>

void fail(const std::string& how, torch::Tensor x) {
  TORCH_CHECK(how != "check", "a tensor of shape ", x.sizes(), " and type ", x.scalar_type(), " on ", x.device());
  TORCH_CHECK(how != "bare check");
  TORCH_CHECK_INDEX(how != "index", "index ", 7, " is out of range");
  TORCH_CHECK_VALUE(how != "value", "the value ", 1.5, " is wrong");
  TORCH_CHECK_TYPE(how != "type", "the type is wrong");
  TORCH_CHECK_NOT_IMPLEMENTED(how != "not implemented", "this is not written yet");
  if (how == "runtime_error") throw std::runtime_error("a runtime error");
  if (how == "invalid_argument") throw std::invalid_argument("an invalid argument");
  if (how == "out_of_range") throw std::out_of_range("out of range");
  if (how == "bad_alloc") throw std::bad_alloc();
  if (how == "key_error") throw py::key_error("a missing key");
  if (how == "int") throw 3;
  if (how == "size") x.size(5);
  if (how == "data_ptr") x.data_ptr<int64_t>();
  if (how == "view") x.view({7, 7});
  if (how == "dispatch") AT_DISPATCH_INTEGRAL_TYPES(x.scalar_type(), "fail", [&] { x.data_ptr<scalar_t>(); });
}

int64_t warn_if_empty(torch::Tensor x) {
  if (x.numel() == 0) {
    TORCH_WARN("a tensor of shape ", x.sizes(), " is empty");
  }
  return x.numel();
}
