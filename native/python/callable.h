// Defines the native base class of Function and Kernel. Only an instance's first call runs Python code.
#pragma once

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Both functions take the arguments of a vectorcall, except that an omitted positional argument may be null. `arrays`
// may be null. Otherwise it has, for each argument, the Array that the caller has already read from it, or null.
PyObject* call_callable(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names,
                        const Array* const* arrays);
PyObject* bind_callable(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names);

}  // namespace kilnjit
