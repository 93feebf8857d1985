// What the Python side cannot do with files and symbols, or not quickly enough.
#pragma once

#include <string>

#include "python.h"

namespace kilnjit {

// The C++ spelling of a mangled name, or the name itself.
std::string demangle(const char* name);

void add_binary_functions(PyObject* module);

}  // namespace kilnjit
