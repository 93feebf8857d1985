// Provides the operations on files, libraries and symbols that Python lacks, or that are too slow in Python.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_system_functions(PyObject* module);

}  // namespace kilnjit
