// Defines a base class whose `self[key]` caches `self._lookup(key)`, so that a repeated key runs no Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Indexed {
  PyObject header;
  PyObject* answers;  // A dict from key to (key, result). The key is repeated so that its types can be compared.
};

extern PyTypeObject indexed_type;

}  // namespace kilnjit
