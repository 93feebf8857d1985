// Makes a TMA descriptor (a CUtensorMap). The driver's rules are checked first, because the driver's error does not say
// which rule was broken. Implemented in cuda/tensor_map.cpp.
#pragma once

#include <optional>
#include <string>

#include "core/array.h"

namespace kilnjit {

constexpr int kMaxMapRank = 5;
constexpr size_t kTensorMapBytes = 128;

// One number for each axis, outermost axis first.
struct AxisValues {
  int count = 0;
  int64_t values[kMaxMapRank];

  int64_t& operator[](int axis) { return values[axis]; }
  int64_t operator[](int axis) const { return values[axis]; }
};

struct MapElement {
  int type;  // A CUtensorMapDataType.
  int size;
  bool is_float;
};

// `box`, `shape` and `strides` are in elements. `swizzle` and `l2_promotion` are in bytes.
struct MapRequest {
  AxisValues box;
  // If set, the next three replace the array's own element type, shape and strides.
  std::optional<MapElement> element;
  std::optional<AxisValues> shape;
  std::optional<AxisValues> strides;
  bool fills_with_nan = false;
  int swizzle = 0;       // The caller has checked that it is 0, 32, 64 or 128.
  int l2_promotion = 0;  // The caller has checked that it is 0, 64, 128 or 256.
};

// The arguments passed to the driver, innermost axis first. A call saved to disk uses them to rebuild the map later.
struct MapEncoding {
  uint64_t shape[kMaxMapRank];
  uint64_t strides[kMaxMapRank];  // In bytes. The driver is not given strides[0], which is the size of `type`.
  unsigned box[kMaxMapRank];
  int type;
  int rank;
  int swizzle;
  int l2_promotion;
  int nan_fill;
};

struct TensorMap {
  void* address;
  int device;
  Framework framework;
  MapEncoding encoding;
  char bytes[kTensorMapBytes];
};

// Thrown if a request breaks one of the driver's rules. The catcher prefixes the message with the function's name.
struct BadTensorMap {
  std::string message;
};

MapElement tfloat32_element();
// The next two throw BadTensorMap.
MapElement map_element(Dtype dtype, int64_t size);
void make_tensor_map(const Array& array, const MapRequest& request, TensorMap& map);

}  // namespace kilnjit
