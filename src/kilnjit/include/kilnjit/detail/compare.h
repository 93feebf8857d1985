// Compares two buffers element by element, to check a replayed call. Used by kilnjit and the programs it exports.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

namespace kilnjit {

struct Mismatch {
  uint64_t count = 0;  // How many elements differ. The other members describe the first mismatch.
  uint64_t first = 0;  // An offset in bytes.
  double expected = 0;
  double actual = 0;
};

// Reads the elements of a dtype, given its name, such as "int32" or "float8_e4m3fn". A complex number is read as two
// elements. A dtype that is not a number is read as single bytes.
class Decoder {
 public:
  explicit Decoder(const std::string& dtype) {
    const bool is_complex = starts_with(dtype, "complex");
    const size_t first_digit = dtype.find_first_of("123456789");
    if (first_digit != std::string::npos) size = std::stoul(dtype.substr(first_digit)) / 8;
    if (is_complex) size /= 2;
    is_float = is_complex || contains(dtype, "float");
    is_signed_ = starts_with(dtype, "int");

    // A name such as "float8_e4m3fnuz" has the number of mantissa bits after "m". "fn" means no infinity, and
    // "uz" means no negative zero.
    const size_t mantissa_digit = std::strlen("float8_e4m");
    if (starts_with(dtype, "float8_") && mantissa_digit < dtype.size()) mantissa_bits_ = dtype[mantissa_digit] - '0';
    if (dtype == "bfloat16") mantissa_bits_ = 7;
    has_infinity_ = !contains(dtype, "fn");
    has_negative_zero_ = !contains(dtype, "uz");
  }

  double read(const char* bytes) const {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes, size);
    if (!is_float) return read_integer(bits);
    if (size == sizeof(double)) return read_as<double>(bytes);
    if (size == sizeof(float)) return read_as<float>(bytes);
    return read_small_float(static_cast<int>(bits));
  }

  size_t size = 1;
  bool is_float;

 private:
  static bool starts_with(const std::string& text, const char* start) { return text.rfind(start, 0) == 0; }
  static bool contains(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

  template <class T>
  static double read_as(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }

  double read_integer(uint64_t bits) const {
    if (!is_signed_) return static_cast<double>(bits);
    const int unused_bits = 64 - 8 * static_cast<int>(size);
    return static_cast<double>(static_cast<int64_t>(bits << unused_bits) >> unused_bits);
  }

  double read_small_float(int bits) const {
    // float8_e8m0fnu has only an exponent.
    if (mantissa_bits_ == 0) return bits == 255 ? NAN : std::ldexp(1.0, bits - 127);

    const int sign_bit = 1 << (8 * size - 1);
    const int max_magnitude = sign_bit - 1;
    const int magnitude = bits & max_magnitude;
    // A format without infinities has a single NaN: encoded as either negative zero or the largest magnitude.
    if (!has_negative_zero_) {
      if (bits == sign_bit) return NAN;
    } else if (!has_infinity_ && magnitude == max_magnitude) {
      return NAN;
    }

    const int top_exponent = max_magnitude >> mantissa_bits_;
    const int bias = top_exponent / 2 + (has_negative_zero_ ? 0 : 1);
    const int exponent = magnitude >> mantissa_bits_;
    const int fraction = bits & ((1 << mantissa_bits_) - 1);
    double value;
    if (has_infinity_ && exponent == top_exponent) {
      value = fraction ? NAN : INFINITY;
    } else if (exponent == 0) {  // A subnormal number has no leading 1.
      value = std::ldexp(fraction, 1 - bias - mantissa_bits_);
    } else {
      value = std::ldexp(fraction + (1 << mantissa_bits_), exponent - bias - mantissa_bits_);
    }
    return bits & sign_bit ? -value : value;
  }

  int mantissa_bits_ = 10;  // Only floats of 8 or 16 bits use this. The default suits float16.
  bool is_signed_;
  bool has_infinity_;
  bool has_negative_zero_;
};

inline bool is_close(double expected, double actual, double rtol, double atol) {
  if (expected == actual) return true;
  if (std::isnan(expected) && std::isnan(actual)) return true;
  return std::isfinite(expected) && std::abs(actual - expected) <= atol + rtol * std::abs(expected);
}

// Compares `size` bytes, element by element. Without a tolerance, the bits must be equal. With a tolerance, two floats
// also match if they are within atol + rtol * |expected|, or if both are NaN.
inline Mismatch compare(const char* expected, const char* actual, size_t size, const Decoder& element, double rtol,
                        double atol) {
  Mismatch found;
  if (size == 0 || std::memcmp(expected, actual, size) == 0) return found;
  const bool has_tolerance = element.is_float && (rtol > 0 || atol > 0);
  for (size_t offset = 0; offset + element.size <= size; offset += element.size) {
    if (std::memcmp(expected + offset, actual + offset, element.size) == 0) continue;
    const double expected_value = element.read(expected + offset);
    const double actual_value = element.read(actual + offset);
    if (has_tolerance && is_close(expected_value, actual_value, rtol, atol)) continue;
    if (found.count == 0) {
      found.first = offset;
      found.expected = expected_value;
      found.actual = actual_value;
    }
    ++found.count;
  }
  return found;
}

}  // namespace kilnjit
