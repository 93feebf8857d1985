// Reads the stream that a user passes, and finds the stream that a framework is using.
#pragma once

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Returns the handle in a stream object, an int or a c_void_p. Throws a Refusal for anything else.
void* stream_handle(PyObject* object);

// `present` is the set of frameworks that the call's arrays come from. Returns the current stream of torch or CuPy,
// whichever is in the set. If both are, their streams must be the same. If neither is, asks whichever is imported.
// Returns null if torch and CuPy have no streams on this type of device.
void* current_stream(const DeviceTable& table, FrameworkSet present, int device);

// Says whether `stream` is the current stream of both torch and CuPy. Ignores a framework that is not in `present`.
bool is_current_stream(void* stream, FrameworkSet present, int device);

// Says whether the current stream of torch or CuPy is being captured into a graph.
bool is_framework_capturing();

// Waits, without the GIL, until all the work in `stream` has run.
void wait_for_stream(const DeviceTable& table, void* stream);

}  // namespace kilnjit
