#include "core/numbers.h"

#include <climits>

namespace kilnjit {
namespace {

struct Range {
  long long low, high;
};

Range range_of(Dtype dtype) {
  using enum Dtype;
  switch (dtype) {
    case boolean: return {0, 1};
    case int8: return {INT8_MIN, INT8_MAX};
    case int16: return {INT16_MIN, INT16_MAX};
    case int32: return {INT32_MIN, INT32_MAX};
    case uint8: return {0, UINT8_MAX};
    case uint16: return {0, UINT16_MAX};
    case uint32: return {0, UINT32_MAX};
    case uint64: return {0, LLONG_MAX};  // The caller handles values that do not fit a long long.
    default: return {LLONG_MIN, LLONG_MAX};
  }
}

}  // namespace

bool try_store_integer(Dtype dtype, long long value, void* out) {
  const Range range = range_of(dtype);
  if (value < range.low || value > range.high) return false;
  store(out, value);
  return true;
}

void store_bits(char* out, unsigned bit_offset, unsigned bit_size, unsigned long long value) {
  for (unsigned source = 0; source < bit_size; ++source) {
    const unsigned target = bit_offset + source;
    const int mask = 1 << target % 8;
    const int others = out[target / 8] & ~mask;
    const bool is_set = value >> source & 1;
    out[target / 8] = static_cast<char>(is_set ? others | mask : others);
  }
}

size_t store_real(Dtype dtype, double value, void* out) {
  switch (dtype) {
    case Dtype::float32: store(out, static_cast<float>(value)); return sizeof(float);
    case Dtype::float64: store(out, value); return sizeof(double);
    case Dtype::longdouble: store<long double>(out, value); return sizeof(long double);
    default: store(out, narrow_float(value, dtype)); return sizeof(uint16_t);
  }
}

double fetch_real(Dtype dtype, const void* bytes) {
  switch (dtype) {
    case Dtype::float32: return fetch<float>(bytes);
    case Dtype::float64: return fetch<double>(bytes);
    case Dtype::longdouble: return static_cast<double>(fetch<long double>(bytes));
    default: return widen_float(fetch<uint16_t>(bytes), dtype);
  }
}

Dtype part_of(Dtype complex) {
  switch (complex) {
    case Dtype::complex128: return Dtype::float64;
    case Dtype::complex64: return Dtype::float32;
    default: return Dtype::float16;
  }
}

}  // namespace kilnjit
