// Reads the stream that a user passes, and finds the stream that a framework is using.
#pragma once

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Returns the handle in a stream object, an int or a c_void_p. Refuses anything else.
void* stream_handle(PyObject* object);

// Returns the current stream of torch or CuPy, whichever has arrays in the call. If both do, their streams must agree.
// If neither does, it asks whichever is imported. Returns null for a device on which they have no streams.
void* current_stream(const DeviceTable& table, FrameworkSet present, int device);

// Says whether `stream` is the current stream of torch and of CuPy. Only those that are in `present` are asked.
bool is_current_stream(void* stream, FrameworkSet present, int device);

// Says whether the current stream of torch or CuPy is being captured into a graph.
bool is_framework_capturing();

// Waits, without the GIL, until all the work in `stream` has run.
void wait_for_stream(const DeviceTable& table, void* stream);

}  // namespace kilnjit
