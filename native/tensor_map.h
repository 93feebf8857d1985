// kj.tensor_map: a TMA descriptor, checked against the driver's rules before the driver sees it.
#pragma once

#include "array.h"
#include "cuda_abi.h"

namespace kilnjit {

struct TensorMapObject {
  PyObject_HEAD PyObject* array;
  void* address;
  int device;
  Framework framework;
  char bytes[sizeof(cuda::TensorMap)];
};

extern PyTypeObject tensor_map_type;

// Refuses a map whose torch tensor has since been given other memory, by `.data =`, set_() or resize_().
void check_unmoved(const TensorMapObject& map);

void add_tensor_map(PyObject* module);

}  // namespace kilnjit
