// Reads a CuPy array straight from its object, which is several times quicker than DLPack.
#pragma once

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Returns false, without raising, unless test_cupy_layout has passed for the object's type.
bool try_read_cupy(PyObject* object, Array& array);

// Tests that a direct read of `object` matches its DLPack export, `expected`. Runs once, on the first non-empty array.
void test_cupy_layout(PyObject* object, const Array& expected);

}  // namespace kilnjit
