// Compares two runs of elements. The call core uses it for replays, and an exported program has a copy.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

namespace kilnjit {

struct Mismatch {
  uint64_t count = 0, first = 0;  // `first` is an offset in bytes.
  double expected = 0, actual = 0;
};

// How to read one element of a dtype. A complex number is two, and what is not a number is bytes.
class Decoder {
 public:
  explicit Decoder(const std::string& dtype) {
    const size_t digits = dtype.find_first_of("123456789");
    const bool complex = dtype.rfind("complex", 0) == 0;
    size = digits == std::string::npos ? 1 : std::stoul(dtype.substr(digits)) / (complex ? 16 : 8);
    is_float = complex || dtype.find("float") != std::string::npos;
    is_signed_ = dtype.rfind("int", 0) == 0;
    mantissa_ = size == 1         ? dtype[digits + 5 < dtype.size() && is_float ? digits + 5 : 0] - '0'
                : dtype[0] == 'b' ? 7
                                  : 10;
    finite_only_ = dtype.find("fn") != std::string::npos;
    unsigned_zero_ = dtype.find("uz") != std::string::npos;
  }

  double read(const char* bytes) const {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes, size);
    const int unused = 64 - 8 * static_cast<int>(size);
    if (!is_float)
      return is_signed_ ? static_cast<double>(static_cast<int64_t>(bits << unused) >> unused)
                        : static_cast<double>(bits);
    return size == 8 ? as<double>(bytes) : size == 4 ? as<float>(bytes) : narrow(static_cast<int>(bits));
  }

  size_t size;
  bool is_float;

 private:
  template <class T>
  static double as(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }

  double narrow(int bits) const {
    if (!mantissa_) return bits == 255 ? NAN : std::ldexp(1.0, bits - 127);  // float8_e8m0fnu
    const int sign = 1 << (8 * size - 1), top = (sign - 1) >> mantissa_, bias = top / 2 + unsigned_zero_;
    const int exponent = (bits & (sign - 1)) >> mantissa_, fraction = bits & ((1 << mantissa_) - 1);
    if (unsigned_zero_ ? bits == sign : finite_only_ && (bits | sign) == 2 * sign - 1) return NAN;
    double value = std::ldexp(fraction + (exponent ? 1 << mantissa_ : 0), (exponent ? exponent : 1) - bias - mantissa_);
    if (!finite_only_ && exponent == top) value = fraction ? NAN : INFINITY;
    return bits & sign ? -value : value;
  }

  int mantissa_;
  bool is_signed_, finite_only_, unsigned_zero_;
};

// With no tolerance the bits must be equal. With one, floats may be within atol + rtol * |expected|, or both NaN.
inline Mismatch compare(const char* expected, const char* actual, size_t size, const Decoder& element, double rtol,
                        double atol) {
  Mismatch found;
  if (!size || !std::memcmp(expected, actual, size)) return found;
  for (size_t at = 0; at + element.size <= size; at += element.size) {
    if (!std::memcmp(expected + at, actual + at, element.size)) continue;
    const double wanted = element.read(expected + at), got = element.read(actual + at);
    const bool close = wanted == got || (std::isnan(wanted) && std::isnan(got)) ||
                       (std::isfinite(wanted) && std::abs(got - wanted) <= atol + rtol * std::abs(wanted));
    if (close && element.is_float && (rtol > 0 || atol > 0)) continue;
    if (!found.count++) found = {1, at, wanted, got};
  }
  return found;
}

}  // namespace kilnjit
