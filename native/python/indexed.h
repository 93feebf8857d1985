// Defines a base class whose `self[key]` caches `self._lookup(key)`, so that a repeated key runs no Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Indexed {
  PyObject header;
  PyObject* answers;  // A dict from key to (key, result). The stored key tells apart equal keys, like 1 and True.
};

extern PyTypeObject indexed_type;

}  // namespace kilnjit
