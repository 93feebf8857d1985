// Raises a Python callback's exception from the call that ran the callback.
#pragma once

#include "core/running_calls.h"
#include "python/python.h"

namespace kilnjit {

// Call these around a host function if `has_callbacks` is set. `place` is an address in the caller's stack frame.
// end_host_call raises the exception of any callback that the function ran.
void begin_host_call(const void* place);
void end_host_call(const void* place);

// Replaces end_host_call for a function that began before the process had any callback.
void end_unrecorded_host_call();

}  // namespace kilnjit
