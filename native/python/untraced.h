// Hides kilnjit's own Python code from torch.compile. While a compiled function runs, Dynamo tries to compile every
// Python frame that starts.
#pragma once

#include "python/python.h"

namespace kilnjit {

// Turns Dynamo off in this thread for a scope, as torch.compiler.disable does, but without importing Dynamo.
class Untraced {
 public:
  Untraced() {
    static PyObject* module_name = intern("torch._C._dynamo.eval_frame");
    static PyObject* function_name = intern("set_eval_frame");
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
    if (module) set_eval_frame_ = optional_attribute(module, function_name);
    if (set_eval_frame_) previous_ = own(PyObject_CallOneArg(set_eval_frame_.get(), Py_None));
  }
  Untraced(const Untraced&) = delete;
  ~Untraced() {
    if (!previous_ || previous_.get() == Py_None) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallOneArg(set_eval_frame_.get(), previous_.get()));
    PyErr_Restore(type, value, traceback);
  }

 private:
  Ref set_eval_frame_;
  Ref previous_;  // Dynamo's previous frame callback.
};

}  // namespace kilnjit
