// kilnjit.tensor_map, and the TensorMap object that it returns.
#pragma once

#include "core/tensor_map.h"
#include "python/python.h"

namespace kilnjit {

bool is_tensor_map(PyObject* object);

// The object must be a tensor map.
const TensorMap& tensor_map_in(PyObject* object);

// Refuses what is no tensor map. It also refuses a map whose torch tensor has been given other memory since, as
// `.data =`, set_() and resize_() do.
const TensorMap& checked_tensor_map(PyObject* object);

// Returns the array within a tensor map, kilnjit.strided or kilnjit.pointer. Anything else is returned as it is.
PyObject* array_behind(PyObject* argument);

void add_tensor_map(PyObject* module);

}  // namespace kilnjit
