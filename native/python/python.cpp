#include "python/python.h"

namespace kilnjit {

void raise(const Ref& exception) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
  throw PythonError{};
}

PyObject* set_error(const DeviceError& error) {
  return guarded([&]() -> PyObject* {
    const Ref platform = call_imported(modules::kDevices, "get", "s", error.platform);
    raise(own(PyObject_CallMethod(platform.get(), "failure", "is", error.status, error.action)));
  });
}

PyObject* set_error(const DeviceUnavailable& error) {
  return guarded([&]() -> PyObject* {
    const Ref platform = call_imported(modules::kDevices, "get", "s", error.platform);
    raise(own(PyObject_CallMethod(platform.get(), "unavailable", "iz", error.status, error.missing)));
  });
}

void raise_without_frames() {
  const Ref error = take_exception();
  own(PyObject_CallOneArg(imported(modules::kLog, "hide_frames").get(), error.get()));
  raise(error);
}

Ref take_exception() {
  if (!PyErr_Occurred()) return Ref::borrow(Py_None);
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw PythonError{};
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref(value);
}

std::vector<Ref> items_of(PyObject* iterable) {
  const Ref tuple = own(PySequence_Tuple(iterable));
  std::vector<Ref> items;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.get()); ++i)
    items.push_back(Ref::borrow(PyTuple_GET_ITEM(tuple.get(), i)));
  return items;
}

}  // namespace kilnjit
