#include "core/overlap.h"

#include <algorithm>
#include <numeric>

namespace kilnjit {
namespace {

// An array's bytes lie in runs of `run` bytes. Each starts at `first` plus a multiple of `period`, and ends by `end`.
struct Footprint {
  int64_t first;
  int64_t end;
  int64_t run;
  int64_t period;
};

int64_t byte_stride(const Array& array, int axis) { return array.strides[axis] * array.itemsize / array.stride_unit; }

Footprint footprint_of(const Array& array) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(array.data));
  if (array.is_contiguous()) {
    const int64_t size = array.element_count() * array.itemsize;
    return {address, address + size, size, 0};
  }
  Footprint footprint{address, address + array.itemsize, array.itemsize, 0};
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    if (array.shape[axis] == 1) continue;
    const int64_t stride = byte_stride(array, axis);
    const int64_t reach = stride * (array.shape[axis] - 1);
    if (reach < 0) footprint.first += reach;
    if (reach > 0) footprint.end += reach;
    if (stride == footprint.run) {
      footprint.run *= array.shape[axis];
    } else {
      footprint.period = std::gcd(footprint.period, stride);
    }
  }
  return footprint;
}

}  // namespace

bool is_same_view(const Array& a, const Array& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.itemsize != b.itemsize || a.device != b.device) return false;
  if (!std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim)) return false;
  if (!a.strides || !b.strides) return a.is_contiguous() && b.is_contiguous();
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (byte_stride(a, axis) != byte_stride(b, axis)) return false;
  }
  return true;
}

bool may_overlap(const Array& a, const Array& b) {
  const Footprint left = footprint_of(a);
  const Footprint right = footprint_of(b);
  if (left.end <= right.first || right.end <= left.first) return false;
  const int64_t period = std::gcd(left.period, right.period);
  if (period == 0) return true;
  // Within each period, the right array's run starts this far after the left one's.
  const int64_t offset = ((right.first - left.first) % period + period) % period;
  return offset < left.run || offset + right.run > period;
}

bool repeats_elements(const Array& array) {
  for (int axis = 0; array.strides && axis < array.ndim; ++axis) {
    if (array.shape[axis] > 1 && array.strides[axis] == 0) return true;
  }
  return false;
}

}  // namespace kilnjit
