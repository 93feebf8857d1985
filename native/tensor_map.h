// kj.tensor_map: a TMA descriptor, checked against the driver's rules before the driver sees it.
#pragma once

#include "array.h"
#include "cuda_abi.h"

namespace kilnjit {

constexpr int kMaxRank = 5;

// What the driver was given, innermost dimension first. A capture makes the map again from this.
struct Encoding {
  uint64_t shape[kMaxRank], strides[kMaxRank];
  unsigned box[kMaxRank];
  int type, rank, swizzle, l2_promotion, nan_fill;
};

struct TensorMapObject {
  PyObject_HEAD PyObject* array;
  void* address;
  int device;
  Framework framework;
  Encoding encoding;
  char bytes[sizeof(cuda::TensorMap)];
};

extern PyTypeObject tensor_map_type;

// Refuses a map whose torch tensor has since been given other memory, by `.data =`, set_() or resize_().
void check_unmoved(const TensorMapObject& map);

void add_tensor_map(PyObject* module);

}  // namespace kilnjit
