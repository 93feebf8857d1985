// The native base class of Function and Kernel. After their first call, a call runs no Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_callable(PyObject* module);

}  // namespace kilnjit
