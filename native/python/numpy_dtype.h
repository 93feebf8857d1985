// Reads NumPy's dtype objects, which CuPy uses too.
#pragma once

#include "core/dtype.h"
#include "python/python.h"

namespace kilnjit {

// The leading members of PyArray_Descr, which are the same in NumPy 1 and 2.
struct NumpyDescr {
  PyObject header;
  PyTypeObject* scalar_type;
  char kind, letter, byteorder, unused;
  int type_number;
};

struct Element {
  Dtype dtype;
  int size;
};

// Returns the element for one of NumPy's built-in number types. For any other type, the size is 0.
Element builtin_element(int type_number);

Element element_of(NumpyDescr* descr);

}  // namespace kilnjit
