// Says how the values of a Python type are read. kilnjit/_call/exporters.py classifies each type once, and the answer
// is cached here.
#pragma once

#include "core/device_table.h"
#include "python/python.h"

namespace kilnjit {

enum class Exporter : uint8_t {
  torch,    // A torch tensor is read by core/torch_tensor.h.
  numpy,    // A NumPy array is read straight from its object.
  cupy,     // A CuPy array is read by cupy_array.h, and the call follows CuPy's current stream.
  jax,      // A JAX array is read through __dlpack__, and is never writable.
  dlpack,   // This is any other type that has __dlpack__.
  buffer,   // This is any other type that has the buffer protocol.
  record,   // A NumPy record is a buffer that stands for one struct.
  ctypes,   // This is a ctypes array, number or structure.
  handle,   // A ctypes.c_void_p holds an address, or receives one.
  integer,  // This and the next three are scalars, such as NumPy's.
  boolean,
  real,
  complex,
  stream,
  unusual,  // `describe` in kilnjit/_call/exporters.py reads it, if it is an array at all.
};

Exporter exporter_of(PyObject* object);

// If DLPack has no number for a device, Python code reads the tensors that go to it.
inline Exporter exporter_for(PyObject* object, const DeviceTable& table) {
  const Exporter exporter = exporter_of(object);
  return table.device_type < 0 && exporter == Exporter::torch ? Exporter::unusual : exporter;
}

// These say whether the object has the type of the last torch tensor, or NumPy array, that was seen. Unlike
// exporter_of, these never look a type up.
bool has_last_torch_type(PyObject* object);
bool has_last_numpy_type(PyObject* object);

}  // namespace kilnjit
