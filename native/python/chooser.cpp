#include "python/chooser.h"

#include "python/markers.h"
#include "python/read_array.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

// An array's class is its Dtype. Any other argument has one of these.
constexpr char kNumber = -1;
constexpr char kOther = -2;

char class_of(PyObject* value, int& device) {
  if (!value || value == Py_None || Py_IS_TYPE(value, &pointer_type)) return kOther;
  if (PyUnicode_Check(value) || is_container(value)) return kOther;
  if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) return kNumber;
  value = unwrapped(value);
  ScopedHold hold;
  Array array;
  if (!try_read_array(value, exporter_of(value), array, hold)) return kOther;
  if (device < 0) device = array.device;
  return static_cast<char>(array.dtype);
}

[[gnu::cold]] Ref names_of(const char* classes, size_t count) {
  Ref names = own(PyList_New(0));
  for (size_t i = 0; i < count; ++i) {
    const char* name = classes[i] == kNumber ? "number" : "";
    if (classes[i] != kNumber && classes[i] != kOther) name = name_of(static_cast<Dtype>(classes[i]));
    append(names.get(), own(PyUnicode_FromString(name)).get());
  }
  return names;
}

}  // namespace

PyObject* Chooser::choose(PyObject* const* args, size_t count, PyObject* keyword_names) {
  const size_t total = count + keyword_count(keyword_names);
  const Ref pattern = own(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(total)));
  char* classes = PyBytes_AS_STRING(pattern.get());
  int device = -1;
  for (size_t i = 0; i < total; ++i) classes[i] = class_of(args[i], device);
  const Ref key = total > count ? own(PyTuple_Pack(2, pattern.get(), keyword_names)) : Ref::borrow(pattern.get());
  if (PyObject* known = PyDict_GetItem(choices_.get(), key.get())) return known;

  const Untraced untraced;
  const Ref names = names_of(classes, total);
  const Ref keywords = keyword_names ? Ref::borrow(keyword_names) : own(PyTuple_New(0));
  const Ref chosen =
      run_python([&] { return PyObject_CallFunction(choose_.get(), "OOi", names.get(), keywords.get(), device); });
  return checked(PyDict_SetDefault(choices_.get(), key.get(), chosen.get()));
}

int Chooser::traverse(visitproc visit, void* arg) const {
  Py_VISIT(choose_.get());
  Py_VISIT(choices_.get());
  return 0;
}

}  // namespace kilnjit
