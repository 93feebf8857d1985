// Calls a host function from Python, in the right device context, and converts its result.
#pragma once

#include "python/arguments.h"

namespace kilnjit {

// Returns the stream that kilnjit.CURRENT_STREAM stands for in a call.
void* current_stream_of(const PythonPlan& plan, const Frame& frame);

PyObject* call_host(const PythonPlan& plan, Arguments& arguments);

// Runs a thunk without the GIL. It raises the exception of a Python callback, or LaunchError for one of C++.
void run_thunk(const PythonPlan& plan, Thunk thunk, void** arguments, void* result);

// A thunk returns a std::string, a std::vector and their like as this. See kilnjit/detail/bind_std.h.
struct EncodedValue {
  char* data;
  size_t size;
};

// Returns the value's bytes, and frees its memory.
Ref take_bytes(const EncodedValue& value);

}  // namespace kilnjit
