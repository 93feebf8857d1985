// kj.strided(x), kj.pointer(x) and kj.CURRENT_STREAM: how a caller relaxes or redirects a check.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Marker {
  PyObject header;
  PyObject* value;
};

extern PyTypeObject strided_type, pointer_type;
extern PyObject* current_stream_marker;

inline PyObject* unwrapped(PyObject* object) {
  const bool marked = Py_IS_TYPE(object, &strided_type) || Py_IS_TYPE(object, &pointer_type);
  return marked ? reinterpret_cast<Marker*>(object)->value : object;
}

void add_markers(PyObject* module);

}  // namespace kilnjit
