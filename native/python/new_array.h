// Allocates an array with the same framework and device as another.
#pragma once

#include <span>

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// The new array is C-contiguous and uninitialised. `description` is the Array that was read from `like`.
Ref new_array(PyObject* like, const Array& description, std::span<const int64_t> shape, Dtype dtype);

}  // namespace kilnjit
