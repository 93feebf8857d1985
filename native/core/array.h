// Describes an array in one way, whichever library made it.
#pragma once

#include <cstdint>

#include "core/dlpack_abi.h"
#include "core/dtype.h"

namespace kilnjit {

// "Foreign" memory is on a kind of device that kilnjit cannot use.
enum class Memory : uint8_t { host, device, managed, npu, foreign };

// DLPack has no device type for an NPU, so kilnjit uses this number. kilnjit/_call/exporters.py has it too.
constexpr int kNpuDeviceType = -1;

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
  int device;  // It is negative for host memory.
  Dtype dtype;
  Memory memory;
  Framework framework;
  bool readonly;

  static Array from_dlpack(const dlpack::Tensor& tensor, Framework framework);

  void place_on_host();
  // `device_type` is a dlpack::DeviceType, or kNpuDeviceType.
  void place_on(int device_type, int device_index, Framework producer);

  int64_t element_count() const;
  // Returns the number of bytes from the first element to the end of the highest one. The array must not be empty.
  int64_t reach() const;
  // As in NumPy and torch, an axis of one element may have any stride. The caller deals with empty arrays.
  bool is_contiguous() const;
  // Writes the strides in elements. It refuses strides that are not whole elements.
  void element_strides(int64_t* out) const;
};

}  // namespace kilnjit
