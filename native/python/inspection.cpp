// Describes and compares arrays for kilnjit.capture, kilnjit.replay and tuning. An ordinary call uses none of this.
#include <kilnjit/detail/compare.h>
#include <kilnjit/detail/tensor_map_bit.h>

#include <cstring>

#include "python/module_parts.h"
#include "python/read_array.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

// The keys are the fields of TensorMap in kilnjit/_model/formats/capture.py.
Ref describe_encoding(const MapEncoding& encoding) {
  Ref map = own(PyDict_New());
  set_item(map, "type", own(PyLong_FromLong(encoding.type)));
  set_item(map, "shape", tuple_of(encoding.shape, encoding.rank));
  set_item(map, "strides", tuple_of(encoding.strides + 1, encoding.rank - 1));
  set_item(map, "box", tuple_of(encoding.box, encoding.rank));
  set_item(map, "swizzle", own(PyLong_FromLong(encoding.swizzle)));
  set_item(map, "l2_promotion", own(PyLong_FromLong(encoding.l2_promotion)));
  set_item(map, "oob_fill", own(PyLong_FromLong(encoding.nan_fill)));
  return map;
}

// `describe` in kilnjit/_sandbox/capture/arguments.py reads these keys.
Ref describe_array(const Array& array) {
  Ref description = own(PyDict_New());
  set_item(description, "address", own(PyLong_FromVoidPtr(array.data)));
  set_item(description, "dtype", own(PyUnicode_FromString(name_of(array.dtype))));
  set_item(description, "itemsize", own(PyLong_FromLongLong(array.itemsize)));
  set_item(description, "shape", tuple_of(array.shape, array.ndim));
  set_item(description, "strides",
           array.strides ? tuple_of(array.strides, array.ndim, array.bytes_per_stride()) : Ref::borrow(Py_None));
  set_item(description, "device_type", own(PyLong_FromLong(array.device_type)));
  set_item(description, "device", own(PyLong_FromLong(array.device)));
  return description;
}

PyObject* describe_value(PyObject*, PyObject* given) {
  return guarded([&]() -> PyObject* {
    PyObject* value = array_behind(given);
    Exporter exporter = exporter_of(value);
    // Have Python describe a tensor, because only Python can identify a device that has no DLPack device type.
    if (exporter == Exporter::torch) exporter = Exporter::unusual;
    ScopedHold hold;
    Array array;
    if (!try_read_array(value, exporter, array, hold)) Py_RETURN_NONE;
    Ref description = describe_array(array);
    set_item(description, "map",
             is_tensor_map(given) ? describe_encoding(tensor_map_in(given).encoding) : Ref::borrow(Py_None));
    return description.release();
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

PyObject* decode(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    const char *data, *dtype;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#s", &data, &size, &dtype)) return nullptr;
    const Decoder element(name_of(dtype_named(dtype)));
    Ref numbers = own(PyList_New(0));
    for (size_t offset = 0; offset + element.size <= static_cast<size_t>(size); offset += element.size) {
      append(numbers.get(), own(PyFloat_FromDouble(element.read(data + offset))).get());
    }
    return numbers.release();
  });
}

PyObject* without_unsafe_bit(PyObject*, PyObject* args) {
  const char *map, *packed_shape, *packed_strides;
  Py_ssize_t map_size, shape_size, strides_size;
  int type;
  if (!PyArg_ParseTuple(args, "y#iy#y#", &map, &map_size, &type, &packed_shape, &shape_size, &packed_strides,
                        &strides_size))
    return nullptr;
  uint64_t shape[kMaxMapRank], strides[kMaxMapRank];
  alignas(kTensorMapBytes) char copy[kTensorMapBytes];
  if (map_size != sizeof copy || shape_size != sizeof shape || strides_size != sizeof strides)
    return PyErr_Format(PyExc_ValueError, "expected a tensor map of 128 bytes, 5 sizes and 5 strides");
  std::memcpy(copy, map, sizeof copy);
  std::memcpy(shape, packed_shape, sizeof shape);
  std::memcpy(strides, packed_strides, sizeof strides);
  // Passing the maximum rank is safe, because an unused dimension has a stride of 0 and is skipped.
  clear_unsafe_bit(copy, type, kMaxMapRank, shape, strides);
  return PyBytes_FromStringAndSize(copy, sizeof copy);
}

}  // namespace

PyMethodDef inspection_functions[] = {
    {"clear_unsafe_bit", without_unsafe_bit, METH_VARARGS,
     "Return a copy of a CUtensorMap with a driver bug worked around. See kilnjit/detail/tensor_map_bit.h."},
    {"decode", decode, METH_VARARGS, "Decode bytes as elements of a dtype, and return a list of floats."},
    {"describe", describe_value, METH_O,
     "Return an array's address, dtype, item size, shape, byte strides, device type, device and tensor map, or None."},
    {"compare", compare_memory, METH_VARARGS,
     "Compare two buffers. Return the number of mismatches, and the first one's offset, expected and actual value."},
    {}};

}  // namespace kilnjit
