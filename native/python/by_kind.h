// Defines the base class of kilnjit.Tuned, which hands each call to the function that was chosen for its kind.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_by_kind(PyObject* module);

}  // namespace kilnjit
