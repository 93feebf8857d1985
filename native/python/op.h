// Defines the base class of kilnjit.Op.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_operator(PyObject* module);

}  // namespace kilnjit
