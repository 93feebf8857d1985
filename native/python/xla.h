// Lets kilnjit/_jax/jax_call.py register XLA's handlers, and the calls that they run.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_xla(PyObject* module);

}  // namespace kilnjit
