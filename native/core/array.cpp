#include "core/array.h"

#include "core/errors.h"

namespace kilnjit {

Array Array::from_dlpack(const dlpack::Tensor& tensor, Framework framework) {
  Array array;
  array.data = reinterpret_cast<char*>(tensor.address());
  array.shape = tensor.shape;
  array.strides = tensor.strides;
  array.itemsize = (tensor.bits * tensor.lanes + 7) / 8;
  array.stride_unit = 1;
  array.ndim = tensor.ndim;
  array.dtype = dtype_from_dlpack(tensor.code, tensor.bits, tensor.lanes);
  array.readonly = false;
  array.place_on(tensor.device_type, tensor.device_id, framework);
  return array;
}

void Array::place_on_host() {
  device_type = dlpack::kCpu;
  device = -1;
  framework = Framework::none;
}

void Array::place_on(int32_t type, int device_index, Framework producer) {
  if (type == dlpack::kCpu || type == dlpack::kCudaHost) return place_on_host();
  device_type = type;
  device = device_index;
  framework = producer;
}

int64_t Array::element_count() const {
  int64_t count = 1;
  for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
  return count;
}

int64_t Array::reach() const {
  if (!strides) return element_count() * itemsize;
  int64_t bytes = itemsize;
  for (int axis = 0; axis < ndim; ++axis) {
    if (strides[axis] > 0) bytes += (shape[axis] - 1) * strides[axis] * bytes_per_stride();
  }
  return bytes;
}

bool Array::is_contiguous() const {
  if (!strides) return true;
  int64_t expected = stride_unit;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

void Array::element_strides(int64_t* out) const {
  int64_t contiguous_stride = 1;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    if (!strides) {
      out[axis] = contiguous_stride;
    } else if (stride_unit == 1) {  // The common case, which needs no division.
      out[axis] = strides[axis];
    } else if (stride_unit != 0 && strides[axis] % stride_unit == 0) {
      out[axis] = strides[axis] / stride_unit;
    } else if (shape[axis] <= 1) {  // An axis with at most one element never uses its stride.
      out[axis] = contiguous_stride;
    } else {
      refuse("uneven");
    }
    contiguous_stride *= shape[axis];
  }
}

}  // namespace kilnjit
