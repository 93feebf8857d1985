// Works around a bug in the tensor maps that NVIDIA's drivers encode. Used by kilnjit and the programs it exports.
#pragma once

#include <cstdint>

namespace kilnjit {

// Clears bit 85 of a tensor map if the tensor has less than 128 KiB of contiguous memory. On Blackwell, the bit lets an
// out-of-bounds copy touch the first 128 KiB at the tensor's address. Drivers set the bit even if the tensor does not
// own all those bytes, and the copy may then fault. Hopper ignores the bit.
//
// The arguments are the same as for cuTensorMapEncodeTiled, so `strides` omits the innermost dimension.
inline void clear_unsafe_bit(void* map, int type, int rank, const uint64_t* shape, const uint64_t* strides) {
  constexpr uint64_t kTouchedBytes = 128 << 10;
  constexpr int kUnsafeBit = 85;
  // The element size of each CUtensorMapDataType.
  constexpr int kTypeCount = 13;
  constexpr unsigned kSizeOfType[kTypeCount] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

  const unsigned element_size = type >= 0 && type < kTypeCount ? kSizeOfType[type] : 0;
  uint64_t contiguous_bytes = shape[0] * element_size;
  for (int axis = 1; axis < rank && contiguous_bytes < kTouchedBytes; ++axis) {
    if (strides[axis - 1] == contiguous_bytes) contiguous_bytes *= shape[axis];
  }
  if (contiguous_bytes >= kTouchedBytes) return;
  auto* bytes = static_cast<unsigned char*>(map);
  bytes[kUnsafeBit / 8] &= ~(1 << (kUnsafeBit % 8));
}

}  // namespace kilnjit
