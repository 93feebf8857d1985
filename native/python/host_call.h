// Calls a host function from Python, in the right device context, and converts its result.
#pragma once

#include "python/arguments.h"

namespace kilnjit {

PyObject* call_host(const PythonPlan& plan, Arguments& arguments);

}  // namespace kilnjit
