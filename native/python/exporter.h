// What kind of thing a Python type is. kilnjit.arrays decides once a type; the core remembers.
#pragma once

#include "python/python.h"

namespace kilnjit {

enum class Exporter : uint8_t {
  torch,    // through torch_tensor.h
  numpy,    // straight from the array object
  cupy,     // __dlpack__, and CuPy's current stream
  jax,      // __dlpack__, never writable
  dlpack,   // any other __dlpack__
  buffer,   // the buffer protocol
  record,   // a NumPy record: a buffer that stands for one struct
  ctypes,   // a ctypes array, number or structure
  handle,   // ctypes.c_void_p: an address, or an object that receives one
  integer,  // NumPy scalars and the like
  boolean,
  real,
  complex,
  stream,
  unusual,  // kilnjit.arrays.describe reads it, if it is an array at all
};

Exporter exporter_of(PyObject* object);

// True if the object has the type of the last torch tensor seen. Unlike exporter_of, it never looks a type up.
bool has_last_torch_type(PyObject* object);

}  // namespace kilnjit
