// A base class whose `self[key]` asks `self._lookup(key)` once and then answers without Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Indexed {
  PyObject header;
  PyObject* answers;  // key -> (key, answer)
};

extern PyTypeObject indexed_type;

void add_indexed(PyObject* module);

}  // namespace kilnjit
