// Defines kilnjit.tensor_map, and the TensorMap object (a CUtensorMap, or TMA descriptor) that it returns.
#pragma once

#include "core/tensor_map.h"
#include "python/python.h"

namespace kilnjit {

bool is_tensor_map(PyObject* object);

// The object must be a tensor map.
const TensorMap& tensor_map_in(PyObject* object);

// Returns the object's map. Throws a Refusal if the object is not a tensor map, or if the map's array has changed
// address since the map was made, as can happen after `.data =`, set_() or resize_().
const TensorMap& checked_tensor_map(PyObject* object);

// Returns the array within a tensor map, kilnjit.strided or kilnjit.pointer. Anything else is returned as it is.
PyObject* array_behind(PyObject* argument);

// These two take the vectorcall arguments of kilnjit.tensor_map, with only the array given by position.
PyObject* new_tensor_map(PyObject* const* args, PyObject* keyword_names);
MapRequest read_map_request(PyObject* const* args, PyObject* keyword_names);

// Says whether a `kj.op` made the map (through new_tensor_map), rather than the user.
bool is_operators_map(PyObject* object);

}  // namespace kilnjit
