// Defines the markers that a caller can pass. kilnjit.strided(x) and kilnjit.pointer(x) relax the checks on an array.
// kilnjit.CURRENT_STREAM is a placeholder for the current stream of the arrays' framework.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Marker {
  PyObject header;
  PyObject* value;
};

extern PyTypeObject strided_type;
extern PyTypeObject pointer_type;
extern PyObject* current_stream_marker;
// A placeholder for an argument that uses its default value, or that XLA supplies later, when it runs the call.
extern PyObject* deferred_marker;

// Returns the value within kilnjit.strided or kilnjit.pointer. Anything else is returned as it is.
inline PyObject* unwrapped(PyObject* object) {
  const bool marked = Py_IS_TYPE(object, &strided_type) || Py_IS_TYPE(object, &pointer_type);
  return marked ? reinterpret_cast<Marker*>(object)->value : object;
}

}  // namespace kilnjit
