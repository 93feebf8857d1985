// Describes and compares arrays for capture, replay and tuning. An ordinary call uses none of this.
#pragma once

#include "python/python.h"

namespace kilnjit {

void add_inspection(PyObject* module);

}  // namespace kilnjit
