#include "python/argument_kinds.h"

#include "core/errors.h"
#include "python/markers.h"
#include "python/module_parts.h"
#include "python/read_array.h"
#include "python/tensor_map.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

constexpr int64_t kNothing = INT64_MIN;  // For None, and for an argument that was left out.
constexpr int kMaxDepth = 32;
constexpr Py_ssize_t kMaxItems = 16;  // The numbers in a list longer than this are left out of the CallKind hash.

PyObject* kind_of(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    PyObject *values, *are_exact;
    int tracks_odd_factors;
    if (!PyArg_ParseTuple(args, "OOp", &values, &are_exact, &tracks_odd_factors)) return nullptr;
    CallKind kind(tracks_odd_factors);
    ArgumentKinds arguments(kind);
    const std::vector<Ref> flags = items_of(are_exact);
    size_t index = 0;
    for (const Ref& value : items_of(values)) {
      arguments.add(value.get(), index < flags.size() && is_true(flags[index].get()));
      ++index;
    }
    return PyLong_FromLongLong(kind.value());
  });
}

}  // namespace

void ArgumentKinds::add(PyObject* value, bool is_exact, int depth) {
  if (!value || value == Py_None || value == deferred_marker) return kind_.add_exact(kNothing);
  if (has_last_torch_type(value) && try_add_tensor(value)) return;
  if (PyLong_Check(value)) return add_integer(value, is_exact);
  if (PyFloat_Check(value)) return kind_.add_real(PyFloat_AS_DOUBLE(value));
  if (PyBytes_Check(value)) return kind_.add_bytes(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
  if (PyUnicode_Check(value)) {
    const auto* characters = static_cast<const char*>(PyUnicode_DATA(value));
    return kind_.add_bytes(characters, PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value));
  }
  if (is_container(value)) return add_container(value, depth);
  if (try_add_array(array_behind(value))) return;
  switch (exporter_of(value)) {
    case Exporter::boolean: return kind_.add_exact(is_true(value));
    case Exporter::integer: return add_integer(own(PyNumber_Index(value)).get(), is_exact);
    case Exporter::real: return add(own(PyNumber_Float(value)).get(), false);
    case Exporter::complex:
      add(attribute(value, "real").get(), false);
      return add(attribute(value, "imag").get(), false);
    case Exporter::stream: return kind_.add_exact(kNothing);
    default: break;
  }
  if (PyRange_Check(value)) return add(own(PyObject_Repr(value)).get(), false);
  if (PyObject_HasAttrString(value, "__fspath__")) return add(own(PyOS_FSPath(value)).get(), false);
  kind_.add_exact(0);
}

void ArgumentKinds::add_integer(PyObject* integer, bool is_exact) {
  const auto number = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(integer));
  is_exact ? kind_.add_exact(number) : kind_.add_size(number);
}

void ArgumentKinds::add_container(PyObject* container, int depth) {
  if (depth > kMaxDepth) return;
  const bool is_dict = PyDict_Check(container);
  const Ref items = own(is_dict ? PyDict_Items(container) : PySequence_Tuple(container));
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(items.get());
  kind_.add_size(count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject* item = PySequence_Fast_GET_ITEM(items.get(), index);
    if (count > kMaxItems && PyList_Check(container) && (PyLong_Check(item) || PyFloat_Check(item))) continue;
    add(item, false, depth + 1);
  }
}

bool ArgumentKinds::try_add_array(PyObject* value) {
  const Exporter exporter = exporter_of(value);
  if (exporter == Exporter::handle) return false;
  ScopedHold hold;
  Array array;
  if (!try_read_array(value, exporter, array, hold)) return false;
  add_array(array);
  return true;
}

[[gnu::flatten]] bool ArgumentKinds::try_add_tensor(PyObject* tensor) {
  try {
    add_array(read_torch_tensor(tensor));
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

void ArgumentKinds::add_array(const Array& array) {
  if (array.dtype == Dtype::record && array.ndim == 0 && array.is_on_host()) {
    return kind_.add_bytes(array.data, array.itemsize);  // Hash a struct's bytes, since any field may be a flag.
  }
  kind_.add_exact(static_cast<int64_t>(array.dtype));
  kind_.add_shape(array);
  if (array.element_count() == 0) return;
  kind_.add_layout(array, array.is_contiguous(), 0);
  if (array_count_ == kMaxAliases) return;
  for (size_t earlier = 0; earlier < array_count_; ++earlier) {
    if (addresses_[earlier] == array.data) kind_.add_alias(earlier, array_count_);
  }
  addresses_[array_count_++] = array.data;
}

PyMethodDef argument_kinds_functions[] = {
    {"kind_of", kind_of, METH_VARARGS, "Return a hash that all calls with similar arguments share."},
    {},
};

}  // namespace kilnjit
