// What the Python side cannot do with files and symbols, or not quickly enough.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_system_functions(PyObject* module);

}  // namespace kilnjit
