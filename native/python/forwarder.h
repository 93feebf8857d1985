// The base of a cpp_jit stub. A Python wrapper would add a third to the call of an extension.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_forwarder(PyObject* module);

}  // namespace kilnjit
