// kj.tensor_map: a TMA descriptor, checked against the driver's rules before the driver sees it.
#pragma once

#include "array.h"
#include "cuda_abi.h"

namespace kilnjit {

struct TensorMapObject {
  PyObject_HEAD PyObject* array;
  PyObject* memory;
  int device;
  Framework framework;
  char bytes[sizeof(cuda::TensorMap)];
};

extern PyTypeObject tensor_map_type;

void add_tensor_map(PyObject* module);

}  // namespace kilnjit
