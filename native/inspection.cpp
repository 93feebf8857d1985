#include "inspection.h"

#include <kilnjit/detail/compare.h>
#include <kilnjit/detail/tensor_map_bit.h>

#include <cstring>

#include "markers.h"
#include "refusal.h"
#include "tensor_map.h"

namespace kilnjit {
namespace {

template <class T>
Ref tuple_of(const T* numbers, int count, int64_t scale = 1) {
  Ref tuple = own(PyTuple_New(count));
  for (int i = 0; i < count; ++i)
    PyTuple_SET_ITEM(tuple.get(), i, checked(PyLong_FromLongLong(static_cast<int64_t>(numbers[i]) * scale)));
  return tuple;
}

Ref encoding_of(PyObject* value) {
  if (!Py_IS_TYPE(value, &tensor_map_type)) return Ref::borrow(Py_None);
  const Encoding& map = reinterpret_cast<TensorMapObject*>(value)->encoding;
  return own(Py_BuildValue("(iNNNiii)", map.type, tuple_of(map.shape, map.rank).release(),
                           tuple_of(map.strides + 1, map.rank - 1).release(), tuple_of(map.box, map.rank).release(),
                           map.swizzle, map.l2_promotion, map.nan_fill));
}

PyObject* describe_value(PyObject*, PyObject* given) {
  return guarded([&]() -> PyObject* {
    PyObject* value = unwrapped(given);
    if (Py_IS_TYPE(value, &tensor_map_type)) value = reinterpret_cast<TensorMapObject*>(value)->array;
    Exporter exporter = exporter_of(value);
    if (exporter == Exporter::torch) exporter = Exporter::unusual;  // Python can tell an NPU's tensor too.
    ScopedHold hold;
    Array array;
    try {
      if (!describe(value, exporter, array, hold)) Py_RETURN_NONE;
    } catch (const Refusal&) {
      Py_RETURN_NONE;
    }
    static constexpr const char* kMemories[] = {"host", "cuda", "managed", "npu", "foreign"};
    const int64_t scale = array.stride_unit ? array.itemsize / array.stride_unit : 1;
    Ref strides = array.strides ? tuple_of(array.strides, array.ndim, scale) : Ref::borrow(Py_None);
    return Py_BuildValue("(NsLNNsiN)", PyLong_FromVoidPtr(array.data), name_of(array.dtype),
                         static_cast<long long>(array.itemsize), tuple_of(array.shape, array.ndim).release(),
                         strides.release(), kMemories[static_cast<int>(array.memory)], array.device,
                         encoding_of(given).release());
  });
}

PyObject* compare_memory(PyObject*, PyObject* args) {
  unsigned long long expected, actual, size;
  const char* dtype;
  double rtol, atol;
  if (!PyArg_ParseTuple(args, "KKKsdd", &expected, &actual, &size, &dtype, &rtol, &atol)) return nullptr;
  const Decoder element(name_of(dtype_named(dtype)));
  const Mismatch found = compare(reinterpret_cast<const char*>(expected), reinterpret_cast<const char*>(actual), size,
                                 element, rtol, atol);
  return Py_BuildValue("(KKdd)", static_cast<unsigned long long>(found.count),
                       static_cast<unsigned long long>(found.first), found.expected, found.actual);
}

PyObject* without_unsafe_bit(PyObject*, PyObject* args) {
  const char *map, *packed_shape, *packed_strides;
  Py_ssize_t map_size, shape_size, strides_size;
  int type;
  if (!PyArg_ParseTuple(args, "y#iy#y#", &map, &map_size, &type, &packed_shape, &shape_size, &packed_strides,
                        &strides_size))
    return nullptr;
  uint64_t shape[kMaxRank], strides[kMaxRank];
  cuda::TensorMap copy;
  if (map_size != sizeof copy || shape_size != sizeof shape || strides_size != sizeof strides)
    return PyErr_Format(PyExc_ValueError, "a map has 128 bytes, and its shape and strides 5 numbers each");
  std::memcpy(&copy, map, sizeof copy);
  std::memcpy(shape, packed_shape, sizeof shape);
  std::memcpy(strides, packed_strides, sizeof strides);
  clear_unsafe_bit(&copy, type, kMaxRank, shape,
                   strides);  // An unused dimension has a stride of 0, and is passed over.
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(&copy), sizeof copy);
}

PyMethodDef functions[] = {
    {"clear_unsafe_bit", without_unsafe_bit, METH_VARARGS,
     "A tensor map from the driver, as tensor_map would leave it."},
    {"describe", describe_value, METH_O,
     "An array's address, dtype, item size, shape, byte strides, memory, device and tensor map; or None."},
    {"compare", compare_memory, METH_VARARGS,
     "How many elements at two addresses differ, the offset of the first, and its two values."},
    {}};

}  // namespace

void add_inspection(PyObject* module) {
  if (PyModule_AddFunctions(module, functions) < 0) throw PythonError{};
}

}  // namespace kilnjit
