// Exporter is an enum of the ways to read a Python object as an argument. kilnjit/_call/exporters.py chooses the way
// once for each Python type, and exporter_of caches the result.
#pragma once

#include "core/device_table.h"
#include "python/python.h"

namespace kilnjit {

enum class Exporter : uint8_t {
  torch,    // Read by core/torch_tensor.h.
  numpy,    // Read straight from the object.
  cupy,     // Read by cupy_array.h. The call runs on CuPy's current stream.
  jax,      // Read through __dlpack__, and never writable.
  dlpack,   // Any other type with __dlpack__.
  buffer,   // Any other type with the buffer protocol.
  record,   // A NumPy record: a buffer that holds one struct.
  ctypes,   // A ctypes array, number or structure.
  handle,   // A ctypes.c_void_p, which holds an address or receives one.
  integer,  // This and the next three are scalar types, such as numpy.int32.
  boolean,
  real,
  complex,
  stream,
  unusual,  // Anything else. `describe` in kilnjit/_call/exporters.py reads it, or reports that it is no array.
};

Exporter exporter_of(PyObject* object);

// Like exporter_of, but a torch tensor counts as `unusual` if DLPack has no type code for the device behind `table`.
inline Exporter exporter_for(PyObject* object, const DeviceTable& table) {
  const Exporter exporter = exporter_of(object);
  return table.device_type < 0 && exporter == Exporter::torch ? Exporter::unusual : exporter;
}

// Fast tests. They compare the object's type with the torch or NumPy type that exporter_of looked up most recently.
bool has_last_torch_type(PyObject* object);
bool has_last_numpy_type(PyObject* object);

}  // namespace kilnjit
