// Describes an array in one way, whichever library made it.
#pragma once

#include <cstdint>

#include "core/device_table.h"
#include "core/dlpack_abi.h"
#include "core/dtype.h"

namespace kilnjit {

// This is the library that made a device array. It decides how a call waits until the array is ready.
enum class Framework : uint8_t {
  none,
  torch,      // The call follows torch's current stream.
  cupy,       // The call follows CuPy's current stream.
  jax,        // JAX hands an array over only when it is ready.
  dlpack,     // The producer is asked through __dlpack__ at each call.
  interface,  // The stream in its __cuda_array_interface__ is read at each call.
};

using FrameworkSet = uint8_t;
constexpr FrameworkSet kNoArrays = 0;
constexpr FrameworkSet bit(Framework framework) { return static_cast<FrameworkSet>(1 << static_cast<int>(framework)); }

constexpr bool has_current_stream(Framework framework) {
  return framework == Framework::torch || framework == Framework::cupy;
}

// An Array owns nothing. The shape and the strides belong to the array's producer.
struct Array {
  char* data;
  const int64_t* shape;
  const int64_t* strides;  // Null means that the array is C-contiguous.
  int64_t itemsize;
  int64_t stride_unit;  // This is 1 if the strides count elements, and the item size if they count bytes.
  int ndim;
  int device;           // It is negative for host memory.
  int32_t device_type;  // As in DeviceTable. Pinned memory counts as dlpack::kCpu.
  Dtype dtype;
  Framework framework;
  bool readonly;

  static Array from_dlpack(const dlpack::Tensor& tensor, Framework framework);

  void place_on_host();
  void place_on(int32_t type, int device_index, Framework producer);
  bool is_on_host() const { return device_type == dlpack::kCpu; }
  bool is_in_memory_of(const DeviceTable& table) const {
    return device_type == table.device_type || device_type == table.managed_type;
  }

  int64_t bytes_per_stride() const { return stride_unit == 1 ? itemsize : 1; }
  int64_t element_count() const;
  // Returns the number of bytes from the first element to the end of the highest one. The array must not be empty.
  int64_t reach() const;
  // As in NumPy and torch, an axis of one element may have any stride. The caller deals with empty arrays.
  bool is_contiguous() const;
  // Writes the strides in elements. It refuses strides that are not whole elements.
  void element_strides(int64_t* out) const;
};

}  // namespace kilnjit
