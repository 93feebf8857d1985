// Inside a function under torch.compile, Dynamo tries to compile every Python frame that starts, kilnjit's own too.
#pragma once

#include "python/python.h"

namespace kilnjit {

// Turns Dynamo off in this thread while it lives, as torch.compiler.disable does, but without importing it.
class Untraced {
 public:
  Untraced() {
    static PyObject *dynamo = intern("torch._C._dynamo.eval_frame"), *setter = intern("set_eval_frame");
    if (PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), dynamo)) set_ = optional_attribute(module, setter);
    if (set_) previous_ = own(PyObject_CallOneArg(set_.get(), Py_None));
  }
  Untraced(const Untraced&) = delete;
  ~Untraced() {
    if (!previous_ || previous_.get() == Py_None) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallOneArg(set_.get(), previous_.get()));
    PyErr_Restore(type, value, traceback);
  }

 private:
  Ref set_, previous_;
};

}  // namespace kilnjit
