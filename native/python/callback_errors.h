// When C++ calls a Python callback that raises, re-raises the exception from the enclosing kilnjit call.
#pragma once

#include "core/running_calls.h"
#include "python/python.h"

namespace kilnjit {

// Call these around a host function once the process has created any callback (`has_callbacks`). `place` is an address
// in the caller's stack frame. end_host_call raises the exception of any callback that the function ran.
void begin_host_call(const void* place);
void end_host_call(const void* place);

// Use this instead of end_host_call if `has_callbacks` became true while the function was running.
void end_unrecorded_host_call();

}  // namespace kilnjit
