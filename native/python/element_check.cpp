// Asks Python whether an array's elements match the struct that the function expects, and caches the verdict.
#include "python/arguments.h"
#include "python/refusal.h"

namespace kilnjit {
namespace {

// ctypes makes a new type for each array length, so the cache of verdicts needs a limit.
constexpr Py_ssize_t kMaxVerdicts = 64;

int64_t row_size(const Array& array) { return array.ndim > 1 ? array.shape[array.ndim - 1] * array.itemsize : 0; }

// `value` must be an object that holds an address. Among those, only ctypes' byref and pointers are Exporter::unusual.
bool is_of_ctypes(PyObject* value) {
  const Exporter exporter = exporter_of(value);
  return exporter == Exporter::ctypes || exporter == Exporter::unusual;
}

// Returns the cache key for the array's verdict, or an empty Ref if the verdict cannot be cached.
Ref verdict_key(PyObject* value, const Array& array) {
  static PyObject* const dtype = intern("dtype");
  static PyObject* const referent = intern("_obj");
  if (is_returned_struct(value)) return own(PyObject_Type(value));
  // The type of a ctypes pointer says what it points to.
  const bool is_ctypes_address = array.dtype == Dtype::address && is_of_ctypes(value);
  if (array.dtype != Dtype::record && !is_ctypes_address) {
    return own(PyLong_FromLongLong(row_size(array) << 16 | array.itemsize << 8 | static_cast<int>(array.dtype)));
  }
  switch (exporter_of(value)) {
    case Exporter::numpy: return Ref::borrow(reinterpret_cast<PyObject*>(numpy_array_in(value).descr));
    case Exporter::record:
    case Exporter::cupy: return own(PyObject_GetAttr(value, dtype));
    case Exporter::ctypes: return own(PyObject_Type(value));
    case Exporter::unusual: {  // Only ctypes' byref and pointers get here.
      const Ref within_byref = optional_attribute(value, referent);
      return own(PyObject_Type(within_byref ? within_byref.get() : value));
    }
    default: return {};
  }
}

}  // namespace

void Arguments::check_deferred(size_t index, const Array& array) {
  const Parameter& parameter = plan_.parameters[index];
  if (!parameter.accepts(array.dtype)) refuse_with_text("dtype", name_of(array.dtype));
  check_elements(index, Py_None, array);
}

void Arguments::compare_elements(size_t index, PyObject* value, const Array& array) {
  const PythonParameter& details = plan_.details[index];
  const bool is_like_last = has_last_numpy_type(value) &&
                            reinterpret_cast<PyObject*>(numpy_array_in(value).descr) == details.last_fitting.get();
  if (!is_like_last) compare_new_elements(index, value, array);
}

[[gnu::noinline]] void Arguments::compare_new_elements(size_t index, PyObject* value, const Array& array) {
  const PythonParameter& details = plan_.details[index];
  Ref key = verdict_key(value, array);
  if (key && key.get() == details.last_fitting.get()) return;
  if (array.element_count() == 0) return;
  const int is_known = key ? PySet_Contains(details.fitting_elements.get(), key.get()) : 0;
  if (is_known < 0) throw PythonError{};
  if (is_known) {
    details.last_fitting = std::move(key);
    return;
  }

  const Untraced untraced;
  const Ref fits_any_shape(parking_at_exit([&] {
    return PyObject_CallFunction(details.check_elements.get(), "OsLL", value, name_of(array.dtype),
                                 static_cast<long long>(array.itemsize), static_cast<long long>(row_size(array)));
  }));
  if (!fits_any_shape) refuse_with_exception("unfit");
  const bool has_one_size = !(bit(array.dtype) & (bit(Dtype::record) | bit(Dtype::other) | bit(Dtype::swapped)));
  if (has_one_size && is_true(fits_any_shape.get())) return plan_.parameters[index].stop_comparing(array.dtype);
  if (PySet_GET_SIZE(details.fitting_elements.get()) == kMaxVerdicts) PySet_Clear(details.fitting_elements.get());
  if (key && PySet_Add(details.fitting_elements.get(), key.get()) < 0) throw PythonError{};
}

}  // namespace kilnjit
