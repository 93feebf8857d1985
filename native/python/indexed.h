// Defines a base class whose `self[key]` calls `self._lookup(key)` once, and then answers without running Python code.
#pragma once

#include "python/python.h"

namespace kilnjit {

struct Indexed {
  PyObject header;
  PyObject* answers;  // A dict from key to (key, answer). The stored key records the types that it had.
};

extern PyTypeObject indexed_type;

}  // namespace kilnjit
