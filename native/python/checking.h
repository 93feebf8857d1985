// Defines the functions that kilnjit/_sandbox/check needs, for work that Python would do too slowly or cannot do at all.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_checking(PyObject* module);

}  // namespace kilnjit
