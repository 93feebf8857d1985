// Groups calls with similar arguments into "kinds". The autotuner tests a candidate kernel on some calls of a kind,
// then trusts it for the whole kind. Saved tuning results list tested kinds by hash, so changing the hash voids them.
#pragma once

#include <bit>
#include <cstddef>

#include "core/array.h"

namespace kilnjit {

// Returns the largest power of two, up to `limit`, that divides the array's address.
inline int64_t alignment_of(const Array& array, int64_t limit) {
  return int64_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(array.data) | static_cast<uintptr_t>(limit));
}

// A hash of the properties that the calls of one kind share.
class CallKind {
 public:
  // Keep these in sync with kilnjit/_tune/kinds.py.
  static constexpr int64_t kExactUpTo = 16;
  static constexpr int64_t kAlignment = 16;

  // With `tracks_odd_factors`, the kind also records whether 3, 5 and 7 divide each size. Without it, the result is a
  // coarser "wide kind". The tuner tests a wide kind on its most awkward case: a size that 3, 5 and 7 do not divide.
  explicit CallKind(bool tracks_odd_factors) : tracks_odd_factors_(tracks_odd_factors) {}

  int64_t value() const { return static_cast<int64_t>(hash_ >> 1); }

  void add_exact(int64_t value) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    hash_ = (std::rotl(hash_, 29) ^ static_cast<uint64_t>(value)) * kGoldenRatio + 1;
  }

  // Large sizes hash the same if they round up to the same power of two and have the same number of trailing zero bits.
  void add_size(int64_t size) {
    if (size >= -kExactUpTo && size <= kExactUpTo) return add_exact(size);
    const uint64_t magnitude = size < 0 ? -static_cast<uint64_t>(size) : size;
    const int64_t bucket = std::bit_width(magnitude - 1);
    int64_t facts = bucket << 16 | std::countr_zero(magnitude) << 8 | (size < 0);
    if (tracks_odd_factors_) facts |= (magnitude % 3 == 0) << 1 | (magnitude % 5 == 0) << 2 | (magnitude % 7 == 0) << 3;
    add_exact(facts);
  }

  // Kernels often special-case 0 and 1, so record how the value compares with both. For NaN, every comparison is false.
  void add_real(double value) {
    add_exact(kRealTag + (value < 1) + 2 * (value >= 0) + 4 * (value > 0) + 8 * (value > 1));
  }

  void add_bytes(const char* bytes, int64_t size) {
    add_exact(size);
    for (int64_t index = 0; index < size; ++index) add_exact(bytes[index]);
  }

  void add_shape(const Array& array) {
    for (int axis = 0; axis < array.ndim; ++axis) add_size(array.shape[axis]);
    add_exact(~array.ndim);
  }

  // Skips aligned, contiguous arrays, so that the kind is the same whether the caller or kilnjit allocates an output.
  void add_layout(const Array& array, bool is_contiguous, int position) {
    const int64_t alignment = alignment_of(array, kAlignment);
    if (alignment == kAlignment && is_contiguous) [[likely]]
      return;
    add_exact(kLayoutTag + position * 2 * kAlignment + alignment);
    if (is_contiguous) return;
    int64_t previous = 0;
    for (int axis = 0; axis < array.ndim; ++axis) {
      if (array.shape[axis] <= 1) continue;
      const int64_t stride = array.strides[axis] * array.bytes_per_stride();
      add_size(stride);
      add_exact((stride > previous) + 2 * (stride * array.shape[axis] == previous));
      previous = stride;
    }
  }

  // Records that two of the call's arrays start at the same address, as in an in-place call.
  void add_alias(size_t first, size_t second) { add_exact(kAliasTag + static_cast<int64_t>(first << 16 | second)); }

 private:
  // The tags keep the values of different properties from colliding with each other, or with sizes.
  static constexpr int64_t kRealTag = int64_t{1} << 40;
  static constexpr int64_t kLayoutTag = int64_t{2} << 40;
  static constexpr int64_t kAliasTag = int64_t{3} << 40;

  bool tracks_odd_factors_;
  uint64_t hash_ = 0;
};

}  // namespace kilnjit
