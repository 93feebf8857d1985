// Gives the exception of a Python callback to the call that has run the callback.
#pragma once

#include "core/running_calls.h"
#include "python/python.h"

namespace kilnjit {

// These enclose a host function if `has_callbacks` is set. `place` is an address in the caller's stack frame. The
// second raises the exception of a callback that the function has run.
void begin_host_call(const void* place);
void end_host_call(const void* place);

// This stands in for end_host_call after a function that began before the process had any callback.
void end_unrecorded_host_call();

}  // namespace kilnjit
