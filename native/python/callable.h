// Defines the native base class of Function and Kernel. Only their first call runs Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

// These take the arguments of a vectorcall, in which a positional argument that is left out may be null.
PyObject* call_callable(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names);
PyObject* bind_callable(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names);

void add_callable(PyObject* module);

}  // namespace kilnjit
