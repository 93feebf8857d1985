#include "python/new_array.h"

#include "python/exporter.h"
#include "python/torch_operators.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

// Indices into NumPy's C API table, which are the same in NumPy 1 and 2.
constexpr int kArrayTypeSlot = 2;
constexpr int kNewFromDescrSlot = 94;
using NewFromDescr = PyObject* (*)(void* type, PyObject* stolen_dtype, int rank, const int64_t* shape,
                                   const int64_t* strides, void* data, int flags, PyObject* base);

[[gnu::cold]] void** find_numpy_table() {
  const Untraced untraced;
  const Ref capsule = own(PyObject_CallNoArgs(imported(modules::kOutputs, "numpy_table").get()));
  void* table = PyCapsule_GetPointer(capsule.get(), nullptr);
  if (!table) throw PythonError{};
  return static_cast<void**>(table);
}

[[gnu::cold]] PyObject* find_numpy_dtype(Dtype dtype) {
  const Untraced untraced;
  return checked(PyObject_CallFunction(imported(modules::kOutputs, "numpy_dtype").get(), "s", name_of(dtype)));
}

Ref new_numpy_array(std::span<const int64_t> shape, Dtype dtype) {
  static void** table = nullptr;
  static PyObject* numpy_dtypes[static_cast<int>(Dtype::address)] = {};
  PyObject*& numpy_dtype = numpy_dtypes[static_cast<int>(dtype)];
  if (!table) table = find_numpy_table();
  if (!numpy_dtype) numpy_dtype = find_numpy_dtype(dtype);
  const auto make = reinterpret_cast<NewFromDescr>(table[kNewFromDescrSlot]);
  const auto rank = static_cast<int>(shape.size());
  return own(make(table[kArrayTypeSlot], Py_NewRef(numpy_dtype), rank, shape.data(), nullptr, nullptr, 0, nullptr));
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
