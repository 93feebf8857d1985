#include "python/torch_operators.h"

#include <algorithm>
#include <string>

#include "core/expression.h"
#include "python/exporter.h"
#include "python/tensor_map.h"
#include "python/torch_api.h"
#include "python/torch_tensors.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

constexpr int kDtypeCount = static_cast<int>(Dtype::other) + 1;
// A list can contain itself, so the search for tensors stops at this depth.
constexpr int kMaxNesting = 32;

using torch::Tensor;
using torch::TensorImpl;

// These three have the calling conventions of c10::IntArrayRef, std::optional<c10::Device> and at::TensorBase.
struct Integers {
  const int64_t* data;
  size_t size;
};
struct OptionalDevice {
  int8_t type;
  int8_t index;
  bool has_value;
};
struct ReturnedTensor {
  Tensor tensor;
  ~ReturnedTensor() {}  // A type with a destructor is returned through memory, and not in a register.
};

// The first six come from torch's stable C interface, in which a tensor's handle points to an at::Tensor. That
// interface cannot wrap a tensor for Python or ask autograd, so the rest are C++ functions. If torch changes the
// parameters of one, its mangled name changes too, and it is not found.
struct Functions {
  int32_t (*empty_strided)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype,
                           int32_t device_type, int32_t device, Tensor** out);
  int32_t (*delete_tensor)(Tensor*);
  int32_t (*is_defined)(const Tensor*, bool* out);
  int32_t (*cpu_device_type)();
  int32_t (*cuda_device_type)();
  int32_t (*dtype_code[kDtypeCount])();  // Null for a dtype that torch lacks.
  PyObject* (*wrap)(const Tensor&);
  bool (*is_grad_enabled)();
  bool (*requires_grad)(const TensorImpl*);
  const Tensor& (*tangent)(const TensorImpl*, uint64_t level, const Tensor&);
  // Null unless torch is built for CUDA. It skips the dispatcher, which is why Inductor's code calls it too.
  ReturnedTensor (*empty_strided_cuda)(Integers shape, Integers strides, int8_t dtype, OptionalDevice);
};

// Returns null unless this version of torch has all the functions.
[[gnu::cold, gnu::noinline]] const Functions* find_functions() {
  using torch::find;
  static Functions found;
  for (int dtype = 0; dtype < kDtypeCount; ++dtype) {
    const std::string name = std::string("aoti_torch_dtype_") + name_of(static_cast<Dtype>(dtype));
    find(found.dtype_code[dtype], name.c_str());
  }
  find(found.empty_strided_cuda,
       "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_6DeviceEE");
  const bool has_all = find(found.empty_strided, "aoti_torch_empty_strided") &&
                       find(found.delete_tensor, "aoti_torch_delete_tensor_object") &&
                       find(found.is_defined, "aoti_torch_is_defined") &&
                       find(found.cpu_device_type, "aoti_torch_device_type_cpu") &&
                       find(found.cuda_device_type, "aoti_torch_device_type_cuda") &&
                       find(found.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE") &&
                       find(found.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv") &&
                       find(found.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
                       find(found.tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE");
  return has_all ? &found : nullptr;
}

// Call this only after some value has been classified as Exporter::torch.
const Functions* functions() {
  static const Functions* const found = find_functions();
  return found;
}

[[gnu::cold, gnu::noinline]] bool ask_python(const char* function, PyObject* value) {
  const Untraced untraced;
  return is_true(own(PyObject_CallOneArg(imported(modules::kOutputs, function).get(), value)).get());
}

// Asking a tensor for its tangent takes a lock, so that is left out unless forward-mode autograd is in use.
bool is_forward_mode_on() {
  static PyObject *globals, *name, *no_level;
  if (!globals) [[unlikely]] {
    name = intern("_current_level");
    no_level = checked(PyLong_FromLong(-1));  // Python has only one object for a small int.
    globals = imported(modules::kForwardAd, "__dict__").release();
  }
  return PyDict_GetItemWithError(globals, name) != no_level;
}

bool has_tangent(const Functions& torch, const Tensor& tensor) {
  bool is_defined = true;
  torch.is_defined(&torch.tangent(tensor.impl, 0, tensor), &is_defined);
  return is_defined;
}

bool needs_gradient_within(PyObject* value, int depth) {
  if (!has_last_torch_type(value)) {
    if (value == Py_None || PyLong_Check(value) || PyFloat_Check(value) || PyUnicode_Check(value)) return false;
    if (is_container(value)) {
      if (depth == kMaxNesting) fail("ArgumentError", "an argument is nested more than %d levels deep.", kMaxNesting);
      const Ref items = PyDict_Check(value) ? own(PyDict_Values(value)) : Ref::borrow(value);
      return std::ranges::any_of(items_of(items.get()),
                                 [&](const Ref& item) { return needs_gradient_within(item.get(), depth + 1); });
    }
    value = array_behind(value);
    if (!is_torch_tensor(value)) return false;
  }
  return GradientTest().needs_gradient(value);
}

bool is_read_natively(PyObject* value) { return has_last_torch_type(value) || exporter_of(value) == Exporter::torch; }

// Returns a handle for `delete_tensor`, or null if torch refuses.
Tensor* allocate(const Functions& torch, const Array& like, Integers shape, Integers strides, int32_t dtype) {
  const bool is_on_host = like.is_on_host();
  const int32_t device_type = is_on_host ? torch.cpu_device_type() : torch.cuda_device_type();
  if (is_on_host || !torch.empty_strided_cuda) {
    Tensor* tensor;
    const bool failed =
        torch.empty_strided(shape.size, shape.data, strides.data, dtype, device_type, like.device, &tensor);
    return failed ? nullptr : tensor;
  }
  const OptionalDevice device{static_cast<int8_t>(device_type), static_cast<int8_t>(like.device), true};
  try {
    const ReturnedTensor returned = torch.empty_strided_cuda(shape, strides, static_cast<int8_t>(dtype), device);
    return new Tensor(returned.tensor);
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

Ref try_new_torch_tensor(const Array& like, std::span<const int64_t> shape, Dtype dtype) {
  const Functions* torch = functions();
  if (!torch || (!like.is_on_host() && like.device_type != dlpack::kCuda)) return {};
  const auto dtype_code = torch->dtype_code[static_cast<int>(dtype)];
  if (!dtype_code) return {};
  int64_t strides[kMaxRank];
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  Tensor* tensor = allocate(*torch, like, {shape.data(), shape.size()}, {strides, shape.size()}, dtype_code());
  if (!tensor) return {};  // Python then tries again, and so raises torch's own error.
  PyObject* object = torch->wrap(*tensor);
  torch->delete_tensor(tensor);
  return own(object);
}

bool needs_gradient(PyObject* value) { return needs_gradient_within(value, 0); }

bool GradientTest::needs_gradient(PyObject* object) {
  if (is_read_natively(object)) [[likely]] {
    const Tensor& tensor = torch_tensor_in(object);
    if (torch::is_unknown_to_autograd(tensor)) return false;
    if (const Functions* torch = functions()) [[likely]] {
      if (!is_forward_mode_on_) is_forward_mode_on_ = is_forward_mode_on();
      const bool is_recorded = torch->requires_grad(tensor.impl) && torch->is_grad_enabled();
      if (!is_recorded && !(*is_forward_mode_on_ && has_tangent(*torch, tensor))) return false;
    }
  }
  return ask_python("needs_gradient", object);
}

void note_write(PyObject* array) {
  if (is_read_natively(array) && torch::try_bump_version(torch_tensor_in(array))) return;
  if (is_torch_tensor(array)) ask_python("note_write", array);
}

}  // namespace kilnjit
