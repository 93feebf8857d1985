#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace kilnjit {
namespace {

constexpr int kMaxSearchSteps = 100'000;

// An axis adds i * `stride` bytes to an address, where i runs from 0 to `last`.
struct Axis {
  int64_t stride;
  int64_t last;
};

int64_t byte_stride(const Array& array, int axis) {
  if (array.strides) return array.strides[axis] * array.bytes_per_stride();
  return std::accumulate(array.shape + axis + 1, array.shape + array.ndim, array.itemsize, std::multiplies());
}

void add_axes(const Array& array, std::vector<Axis>& axes) {
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] > 1) axes.push_back({std::abs(byte_stride(array, axis)), array.shape[axis] - 1});
  }
}

// Tests whether a distance in bytes can be written as a sum of i * stride, with one index i for each axis. In typical
// views a whole axis fits within one step of the axis with the next larger stride, so there are few indices to try.
class Search {
 public:
  explicit Search(std::vector<Axis> axes) {
    std::ranges::sort(axes, {}, &Axis::stride);
    for (const Axis& axis : axes) {
      if (axis.stride != 0) add_level(axis);
    }
  }

  bool may_reach(int64_t distance) { return may_reach(distance, levels_.size()); }

 private:
  struct Level {
    Axis axis;
    int64_t reach;    // The greatest distance that this axis and all axes with smaller strides can cover together.
    int64_t divisor;  // The greatest common divisor of this axis's stride and all larger strides.
  };

  void add_level(const Axis& axis) {
    const int64_t reach = reach_of(levels_.size()) + axis.stride * axis.last;
    Axis* finer = levels_.empty() ? nullptr : &levels_.back().axis;
    const bool continues_finer =
        finer && axis.stride % finer->stride == 0 && axis.stride / finer->stride <= finer->last + 1;
    if (continues_finer) {
      finer->last += axis.stride / finer->stride * axis.last;
      levels_.back().reach = reach;
      return;
    }
    for (Level& level : levels_) level.divisor = std::gcd(level.divisor, axis.stride);
    levels_.push_back({axis, reach, axis.stride});
  }

  int64_t reach_of(size_t count) const { return count == 0 ? 0 : levels_[count - 1].reach; }

  // Says whether the first `count` levels, which have the smallest strides, can cover `distance` exactly.
  bool may_reach(int64_t distance, size_t count) {
    if (distance < 0 || distance > reach_of(count)) return false;
    if (count == 0) return true;
    // Levels from index `finer` up cover only multiples of `divisor`, so the levels below must cover the remainder.
    for (size_t finer = 0; finer < count; ++finer) {
      if (distance % levels_[finer].divisor > reach_of(finer)) return false;
    }
    const auto [stride, last] = levels_[count - 1].axis;
    for (int64_t steps = std::min(last, distance / stride); steps >= 0; --steps) {
      const int64_t rest = distance - steps * stride;
      if (rest > reach_of(count - 1)) break;
      if (++steps_taken_ > kMaxSearchSteps || may_reach(rest, count - 1)) return true;
    }
    return false;
  }

  std::vector<Level> levels_;
  int steps_taken_ = 0;
};

// Says whether `a` and `b` may share a byte. `gap` is the distance from a's lowest byte to b's highest. They share a
// byte if some offset upward from a's lowest byte, plus some offset downward from b's highest byte, equals `gap`.
[[gnu::noinline]] bool may_meet(const Array& a, const Array& b, int64_t gap) {
  std::vector<Axis> axes{{1, a.itemsize - 1 + b.itemsize - 1}};
  add_axes(a, axes);
  add_axes(b, axes);
  return Search(std::move(axes)).may_reach(gap);
}

}  // namespace

Bounds bounds_of(const Array& array) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(array.data));
  Bounds bounds{address, address + array.itemsize};
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    const int64_t stride = array.strides ? array.strides[axis] * array.bytes_per_stride() : bounds.end - address;
    const int64_t reach = stride * (array.shape[axis] - 1);
    if (reach < 0) {
      bounds.first += reach;
    } else {
      bounds.end += reach;
    }
  }
  return bounds;
}

bool is_same_view(const Array& a, const Array& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.itemsize != b.itemsize || a.device != b.device) return false;
  if (!std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim)) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.shape[axis] > 1 && byte_stride(a, axis) != byte_stride(b, axis)) return false;
  }
  return true;
}

bool may_overlap(const Array& a, const Array& b) {
  const Bounds left = bounds_of(a);
  const Bounds right = bounds_of(b);
  if (!left.meets(right)) return false;
  return may_meet(a, b, right.end - 1 - left.first);
}

bool may_overlap_itself(const Array& array) {
  std::vector<Axis> axes;
  add_axes(array, axes);
  std::ranges::sort(axes, {}, &Axis::stride);
  // Suppose two elements share a byte. Of the axes on which their indices differ, take the one with the largest stride.
  // Steps along the smaller-stride axes, forward or backward, must cancel its offset. Try each axis in that role.
  std::vector<Axis> finer{{1, 2 * (array.itemsize - 1)}};
  int64_t finer_reach = array.itemsize - 1;
  for (const Axis& axis : axes) {
    if (axis.stride <= finer_reach) {
      std::vector<Axis> all = finer;
      all.push_back({axis.stride, axis.last - 1});
      if (Search(std::move(all)).may_reach(finer_reach - axis.stride)) return true;
    }
    finer.push_back({axis.stride, 2 * axis.last});
    finer_reach += axis.stride * axis.last;
  }
  return false;
}

}  // namespace kilnjit
