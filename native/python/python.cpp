#include "python/python.h"

namespace kilnjit {
namespace {

constexpr const char* kDriverModule = "kilnjit._devices.cuda.driver";

void set_exception(const Ref& exception) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception.get())), exception.get());
}

}  // namespace

void raise(const Ref& exception) {
  set_exception(exception);
  throw PythonError{};
}

PyObject* set_error(const DriverError& error) {
  return guarded([&]() -> PyObject* {
    const Ref make_error = imported(kDriverModule, "failure");
    raise(own(PyObject_CallFunction(make_error.get(), "is", error.result, error.action)));
  });
}

PyObject* set_error(const DriverUnavailable& error) {
  return guarded([&]() -> PyObject* {
    const Ref make_error = imported(kDriverModule, "unavailable");
    raise(own(PyObject_CallFunction(make_error.get(), "zi", error.missing, error.init_result)));
  });
}

void raise_without_frames() {
  const Ref error = take_exception();
  own(PyObject_CallOneArg(imported("kilnjit._system.log", "hide_frames").get(), error.get()));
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
