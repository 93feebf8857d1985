// Calls a host function from Python, in the right device context, and converts its result.
#pragma once

#include "python/arguments.h"

namespace kilnjit {

// Returns the stream that kilnjit.CURRENT_STREAM resolves to in this call.
void* current_stream_of(const PythonPlan& plan, const Frame& frame);

PyObject* call_host(const PythonPlan& plan, Arguments& arguments);

// Runs a thunk (the generated wrapper that unpacks the arguments and calls the user's function) without the GIL.
// Re-raises a Python callback's exception, and turns a C++ exception into a LaunchError.
void run_thunk(const PythonPlan& plan, Thunk thunk, void** arguments, void* result);

// How a thunk returns a std::string, a std::vector or similar. See kilnjit/include/kilnjit/detail/bind_std.h.
struct EncodedValue {
  char* data;
  size_t size;
};

// Copies the value into a Python bytes object, and frees `value.data`.
Ref take_bytes(const EncodedValue& value);

}  // namespace kilnjit
