// The native bases of Function and Kernel, and of what their bind() returns.
#pragma once

#include "python.h"

namespace kilnjit {

void add_callables(PyObject* module);

}  // namespace kilnjit
