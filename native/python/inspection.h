// What capture, replay and tuning ask of the core. No ordinary call comes here.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_inspection(PyObject* module);

}  // namespace kilnjit
