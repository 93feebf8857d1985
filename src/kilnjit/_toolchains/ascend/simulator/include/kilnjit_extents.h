// Bounds checks missing from the simulator of PTO, Ascend's tile library. simulator/compiler.py inserts calls to them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace kilnjit_simulator {

inline void check_range(const char* what, int64_t value, int64_t most) {
  if (value >= 0 && value <= most) return;
  const std::string range = ", but must be from 0 to " + std::to_string(most);
  throw std::out_of_range("a constraint was violated: " + std::string(what) + " is " + std::to_string(value) + range);
}

// PTO stores a tile's extents as unsigned, so a negative extent arrives as a large number.
inline unsigned checked_extent(const char* what, unsigned extent, int most) {
  check_range(what, static_cast<int>(extent), most);
  return extent;
}

inline void check_mapped(__int128 first, __int128 end) {
  const __int128 start = first - first % sysconf(_SC_PAGESIZE);
  if (first >= 0 && end <= INT64_MAX) {
    // Here msync has no effect, except that it fails with ENOMEM if part of the range is unmapped.
    const int result = msync(reinterpret_cast<void*>(uintptr_t(start)), size_t(end - start), MS_ASYNC);
    if (result == 0 || errno != ENOMEM) return;
  }
  throw std::out_of_range("a global tensor's shape and strides reach beyond its memory");
}

// Checks the bounds of a tile load or store. Both copy every element of `global`, a tensor in global memory.
template <class Tile, class Global>
void check_copy(Tile&, Global& global) {
  constexpr int kRank = 5;
  int64_t shape[kRank];
  __int128 lowest = 0, highest = 0;  // The lowest and highest element offsets.
  for (int axis = 0; axis < kRank; ++axis) {
    shape[axis] = global.GetShape(axis);
    check_range("an extent of a global tensor", shape[axis], INT_MAX);
    const __int128 reach = __int128(shape[axis] - 1) * global.GetStride(axis);
    (reach < 0 ? lowest : highest) += reach;
  }
  for (const int64_t extent : shape) {
    if (extent == 0) return;
  }
  if constexpr (requires { Tile::Rows + Tile::Cols + Tile::isRowMajor; }) {
    int64_t rows = shape[3], columns = shape[4];
    int64_t& stacked = Tile::isRowMajor ? rows : columns;  // Gets multiplied by the first three extents.
    for (int axis = 0; axis < 3 && stacked <= INT_MAX; ++axis) stacked *= shape[axis];
    check_range("the number of rows that are copied", rows, Tile::Rows);
    check_range("the number of columns that are copied", columns, Tile::Cols);
  }
  using Element = typename Global::DType;
  const __int128 address = reinterpret_cast<uintptr_t>(global.data());
  // A one-byte class type may pack two 4-bit elements into each byte.
  const int packing = sizeof(Element) == 1 && !std::is_arithmetic_v<Element> ? 2 : 1;
  const int size = sizeof(Element);
  check_mapped(address + lowest * size / packing, address + highest * size / packing + size);
}

}  // namespace kilnjit_simulator
