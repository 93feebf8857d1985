// Makes up the elements of arrays for tuning, and looks at what a call has made of them.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_elements(PyObject* module);

}  // namespace kilnjit
