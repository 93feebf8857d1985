#include "python/new_array.h"

#include <algorithm>
#include <string>

#include "core/expression.h"
#include "core/torch_tensor.h"
#include "python/exporter.h"

namespace kilnjit {
namespace {

// Indices into NumPy's C API table, which are the same in NumPy 1 and 2.
constexpr int kArrayTypeSlot = 2;
constexpr int kNewFromDescrSlot = 94;
using NewFromDescr = PyObject* (*)(void* type, PyObject* stolen_dtype, int rank, const int64_t* shape,
                                   const int64_t* strides, void* data, int flags, PyObject* base);

[[gnu::cold]] void** find_numpy_table() {
  void* table = PyCapsule_GetPointer(call_imported(modules::kOutputs, "numpy_table").get(), nullptr);
  if (!table) throw PythonError{};
  return static_cast<void**>(table);
}

Ref new_numpy_array(std::span<const int64_t> shape, Dtype dtype) {
  static void** table = nullptr;
  static PyObject* numpy_dtypes[static_cast<int>(Dtype::address)] = {};
  PyObject*& numpy_dtype = numpy_dtypes[static_cast<int>(dtype)];
  if (!table) table = find_numpy_table();
  if (!numpy_dtype) [[unlikely]]
    numpy_dtype = call_imported(modules::kOutputs, "numpy_dtype", "s", name_of(dtype)).release();
  const auto make = reinterpret_cast<NewFromDescr>(table[kNewFromDescrSlot]);
  const auto rank = static_cast<int>(shape.size());
  return own(make(table[kArrayTypeSlot], Py_NewRef(numpy_dtype), rank, shape.data(), nullptr, nullptr, 0, nullptr));
}

using torch::Tensor;

constexpr int kDtypeCount = static_cast<int>(Dtype::other) + 1;

// These three structs have the same ABI as c10::IntArrayRef, std::optional<c10::Device> and at::TensorBase.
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

// The first five members come from torch's stable C interface, where a tensor handle is a pointer to an at::Tensor. The
// rest are C++ functions, looked up by mangled name, so the look-up fails safely if torch changes their parameters.
struct Functions {
  int32_t (*empty_strided)(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype,
                           int32_t device_type, int32_t device, Tensor** out);
  int32_t (*delete_tensor)(Tensor*);
  int32_t (*cpu_device_type)();
  int32_t (*cuda_device_type)();
  int32_t (*dtype_code[kDtypeCount])();  // Null for a dtype that torch lacks.
  PyObject* (*wrap)(const Tensor&);
  // Bypasses the dispatcher, so is faster than `empty_strided`. Inductor uses it too. Null if torch lacks CUDA.
  ReturnedTensor (*empty_strided_cuda)(Integers shape, Integers strides, int8_t dtype, OptionalDevice);
};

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
                       find(found.cpu_device_type, "aoti_torch_device_type_cpu") &&
                       find(found.cuda_device_type, "aoti_torch_device_type_cuda") &&
                       find(found.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  return has_all ? &found : nullptr;
}

// Allocates a tensor on the device of `like`. Returns a handle to free with `delete_tensor`, or null on failure.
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

// Allocates on the device of the torch tensor `like`. Returns an empty Ref if Python must do the allocation instead.
Ref try_new_torch_tensor(const Array& like, std::span<const int64_t> shape, Dtype dtype) {
  static const Functions* const torch = find_functions();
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
  if (!tensor) return {};  // new_array then retries through Python, which raises torch's own error.
  PyObject* object = torch->wrap(*tensor);
  torch->delete_tensor(tensor);
  return own(object);
}

}  // namespace

Ref new_array(PyObject* like, const Array& description, std::span<const int64_t> shape, Dtype dtype) {
  const Exporter exporter = exporter_of(like);
  const bool is_number = dtype < Dtype::address;
  if (exporter == Exporter::numpy && is_number) return new_numpy_array(shape, dtype);
  if (exporter == Exporter::torch) {
    if (Ref tensor = try_new_torch_tensor(description, shape, dtype)) return tensor;
  }
  const Untraced untraced;
  static PyObject* empty = nullptr;
  if (!empty) empty = imported(modules::kOutputs, "empty").release();
  const Ref sizes = tuple_of(shape.data(), static_cast<int>(shape.size()));
  Ref array(PyObject_CallFunction(empty, "OOz", like, sizes.get(), is_number ? name_of(dtype) : nullptr));
  if (!array) raise_without_frames();
  return array;
}

}  // namespace kilnjit
