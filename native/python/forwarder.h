// Defines the native base class of a cpp_jit stub, which forwards each call to the function that was built.
// A wrapper written in Python would make a call of an extension take a third longer.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_forwarder(PyObject* module);

}  // namespace kilnjit
