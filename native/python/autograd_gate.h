// Defines the kernel that an operator registers for torch's autograd keys.
//
// Most calls have plain tensors, and need no gradient. The gate hands those straight to the operator, and so spares
// them torch's Python code and a second trip through the dispatcher.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_autograd_gate(PyObject* module);

}  // namespace kilnjit
