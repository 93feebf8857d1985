// What kind of thing a Python type is. kilnjit.arrays decides once a type; the core remembers.
#pragma once

#include "dlpack_abi.h"
#include "python.h"

namespace kilnjit {

enum class Exporter : uint8_t {
  torch,    // through torch's DLPack function table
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

// Set when the first torch tensor is seen. Null before, and for a torch that has no table.
extern const dlpack::ExchangeApi* torch_api;

// Describes a tensor as torch_api does. False, with a Python exception set, if it cannot be.
bool read_torch_tensor(PyObject* tensor, dlpack::Tensor& out);

// The same if that takes no look-up, because the last torch tensor was of its type. Sets no exception.
bool read_recent_torch_tensor(PyObject* object, dlpack::Tensor& out);

}  // namespace kilnjit
