// Writes numbers to memory as a given dtype, and reads them back.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/dtype.h"

namespace kilnjit {

template <class T>
void store(void* out, T value) {
  std::memcpy(out, &value, sizeof value);
}

template <class T>
T fetch(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// Returns false if the value does not fit the dtype. Otherwise writes 8 bytes to `out`, even for a narrower dtype.
bool try_store_integer(Dtype dtype, long long value, void* out);

// Writes the low `bit_size` bits of a value into a bit-field, and leaves the surrounding bits alone.
void store_bits(char* out, unsigned bit_offset, unsigned bit_size, unsigned long long value);

// Returns the number of bytes written.
size_t store_real(Dtype dtype, double value, void* out);
double fetch_real(Dtype dtype, const void* bytes);

// Returns the dtype of a complex number's real and imaginary parts.
Dtype part_of(Dtype complex);

}  // namespace kilnjit
