// The call of a host function with a packed frame.
#pragma once

#include "frame.h"

namespace kilnjit {

PyObject* call_host(const Plan& plan, Frame& frame);

}  // namespace kilnjit
