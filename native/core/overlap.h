// Tests whether arrays overlap in memory. None of these functions accepts an empty array.
#pragma once

#include "core/array.h"

namespace kilnjit {

// The addresses from an array's lowest byte to just past its highest.
struct Bounds {
  bool meets(const Bounds& other) const { return first < other.end && other.first < end; }

  int64_t first;
  int64_t end;
};

Bounds bounds_of(const Array& array);

bool is_same_view(const Array& a, const Array& b);

// Returns false only if the arrays share no byte. Exact, except that it returns true if the search takes too long.
bool may_overlap(const Array& a, const Array& b);

// Says whether two elements of the array may share a byte, as in a broadcast array or a sliding window.
bool may_overlap_itself(const Array& array);

}  // namespace kilnjit
