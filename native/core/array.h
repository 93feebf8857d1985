// A view of an array from any framework, such as NumPy or torch.
#pragma once

#include <cstdint>

#include "core/device_table.h"
#include "core/dlpack_abi.h"
#include "core/dtype.h"

namespace kilnjit {

// The library that made a device array. It decides how a call waits for the device work that is writing the array.
enum class Framework : uint8_t {
  none,
  torch,      // The call runs on torch's current stream.
  cupy,       // The call runs on CuPy's current stream.
  jax,        // JAX hands over an array only once it is computed, so the call need not wait.
  dlpack,     // Each call passes its stream to __dlpack__, which makes that stream wait for the array.
  interface,  // Each call waits for the stream in __cuda_array_interface__.
};

using FrameworkSet = uint8_t;
constexpr FrameworkSet kNoArrays = 0;
constexpr FrameworkSet bit(Framework framework) { return static_cast<FrameworkSet>(1 << static_cast<int>(framework)); }

constexpr bool has_current_stream(Framework framework) {
  return framework == Framework::torch || framework == Framework::cupy;
}

// An Array owns nothing. The shape and the strides belong to the object that the Array was read from.
struct Array {
  char* data;
  const int64_t* shape;
  const int64_t* strides;  // Null if the array is C-contiguous.
  int64_t itemsize;
  int64_t stride_unit;  // 1 if the strides count elements, or the item size if they count bytes.
  int ndim;
  int device;           // Negative for host memory.
  int32_t device_type;  // A DLPack device type, as in DeviceTable. Pinned memory counts as dlpack::kCpu.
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
  // Returns the number of bytes from `data` to the end of the highest element in memory. The array must not be empty.
  int64_t reach() const;
  // As in NumPy and torch, an axis of one element may have any stride. But an empty array's strides are checked too.
  bool is_contiguous() const;
  // Writes the strides to `out`, counted in elements. Throws if a stride is not a whole number of elements.
  void element_strides(int64_t* out) const;
};

}  // namespace kilnjit
