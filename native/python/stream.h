// CUDA streams: the one a user names, and the one a framework is using.
#pragma once

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// The handle of a stream object, an int or a c_void_p. Refuses anything else.
void* stream_handle(PyObject* object);

// The current stream of the frameworks whose arrays are in a call, which must agree. If none of them has
// such a thing, that of whichever is imported.
void* current_stream(FrameworkSet present, int device);

// Whether `stream` is the current one of each framework that is present and has such a thing.
bool is_current_stream(void* stream, FrameworkSet present, int device);

// Whether the current stream of torch or CuPy is being captured into a graph.
bool is_framework_capturing();

// Waits, without the GIL, until all the work in `stream` has run.
void wait_for_stream(void* stream);

}  // namespace kilnjit
