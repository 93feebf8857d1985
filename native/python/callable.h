// Defines the native base class of Function and Kernel. Only their first call runs Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_callable(PyObject* module);

}  // namespace kilnjit
