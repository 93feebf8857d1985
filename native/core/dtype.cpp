#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iterator>

#include "core/dlpack_abi.h"

namespace kilnjit {
namespace {

constexpr const char* kNames[] = {
    "bool",           "int8",      "int16",      "int32",         "int64",           "uint8",       "uint16",
    "uint32",         "uint64",    "float16",    "bfloat16",      "float32",         "float64",     "longdouble",
    "complex32",      "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float8_e8m0fnu", "address",   "record",     "byte-swapped",  "object",          "none",        "other"};
static_assert(std::size(kNames) == static_cast<size_t>(Dtype::other) + 1);

constexpr unsigned kTypeCodeCount = 16;
constexpr unsigned kSizeCount = 32;

// Indexed by DLPack's type code, and then by the element's size in bytes.
constexpr auto kByDlpack = [] {
  using enum Dtype;
  std::array<std::array<Dtype, kSizeCount>, kTypeCodeCount> table{};
  for (auto& row : table) row.fill(other);
  const auto add_sizes = [&](unsigned code, unsigned bytes, std::initializer_list<Dtype> dtypes) {
    for (const Dtype dtype : dtypes) {
      table[code][bytes] = dtype;
      bytes *= 2;
    }
  };
  add_sizes(dlpack::kInt, 1, {int8, int16, int32, int64});
  add_sizes(dlpack::kUInt, 1, {uint8, uint16, uint32, uint64});
  add_sizes(dlpack::kFloat, 2, {float16, float32, float64});
  add_sizes(dlpack::kComplex, 4, {complex32, complex64, complex128});
  table[dlpack::kBfloat][2] = bfloat16;
  table[dlpack::kBool][1] = boolean;
  table[dlpack::kFloat8E4m3fn][1] = float8_e4m3fn;
  table[dlpack::kFloat8E4m3fnuz][1] = float8_e4m3fnuz;
  table[dlpack::kFloat8E5m2][1] = float8_e5m2;
  table[dlpack::kFloat8E5m2fnuz][1] = float8_e5m2fnuz;
  table[dlpack::kFloat8E8m0fnu][1] = float8_e8m0fnu;
  return table;
}();

constexpr int kSignBit = 0x8000;

int mantissa_bits(Dtype dtype) { return dtype == Dtype::float16 ? 10 : 7; }
int exponent_bits(Dtype dtype) { return 15 - mantissa_bits(dtype); }
// Infinities and NaNs have this exponent.
int top_exponent(Dtype dtype) { return (1 << exponent_bits(dtype)) - 1; }
int exponent_bias(Dtype dtype) { return top_exponent(dtype) / 2; }

}  // namespace

const char* name_of(Dtype dtype) { return kNames[static_cast<int>(dtype)]; }

Dtype dtype_named(const char* name) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (std::strcmp(name, kNames[i]) == 0) return static_cast<Dtype>(i);
  }
  return Dtype::other;
}

Dtype dtype_from_dlpack(unsigned code, unsigned bits, unsigned lanes) {
  if (lanes != 1 || code >= kTypeCodeCount) return Dtype::other;
  if (bits % 8 != 0 || bits / 8 >= kSizeCount) return Dtype::other;
  return kByDlpack[code][bits / 8];
}

int dlpack_code_of(Dtype dtype) {
  for (unsigned code = 0; code < kTypeCodeCount && dtype != Dtype::other; ++code) {
    if (std::ranges::count(kByDlpack[code], dtype) > 0) return static_cast<int>(code);
  }
  return -1;
}

Dtype dtype_from_format(const char* format, long itemsize) {
  if (!format) return Dtype::uint8;
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  const bool big_endian = *format == '>' || *format == '!';
  const bool has_byte_order = *format && std::strchr("@=<>!^", *format);
  if (has_byte_order) ++format;
  if (*format == 'T') return Dtype::record;
  if (*format == '&') return Dtype::address;
  if (big_endian && itemsize > 1) return Dtype::swapped;
  const unsigned bits = static_cast<unsigned>(itemsize) * 8;
  if (format[0] == 'Z' && format[1]) return dtype_from_dlpack(dlpack::kComplex, bits, 1);
  const bool is_one_letter = format[0] && !format[1];
  if (!is_one_letter) return Dtype::other;
  switch (*format) {
    case '?': return Dtype::boolean;
    case 'b':
    case 'h':
    case 'i':
    case 'l':
    case 'q':
    case 'n': return dtype_from_dlpack(dlpack::kInt, bits, 1);
    case 'H':
    case 'I':
    case 'L':
    case 'Q':
    case 'N': return dtype_from_dlpack(dlpack::kUInt, bits, 1);
    case 'B':
    case 'c': return itemsize == 1 ? Dtype::uint8 : Dtype::record;  // ctypes reports unions as 'B' too.
    case 'e':
    case 'f':
    case 'd': return dtype_from_dlpack(dlpack::kFloat, bits, 1);
    case 'g': return Dtype::longdouble;
    case 'P':
    case 'z':
    case 'Z': return Dtype::address;
    case 'O': return Dtype::object;
    default: return Dtype::other;
  }
}

uint16_t narrow_float(double value, Dtype dtype) {
  const int mantissa = mantissa_bits(dtype);
  const int bias = exponent_bias(dtype);
  const int infinity = top_exponent(dtype) << mantissa;
  const int sign = std::signbit(value) ? kSignBit : 0;
  int bits = infinity;
  if (std::isnan(value)) {
    bits |= 1 << (mantissa - 1);
  } else if (!std::isinf(value)) {
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    // The significand includes the leading 1, so rounding up carries into the exponent by itself.
    const int significand = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), mantissa - exponent)));
    bits = std::min(((exponent + bias - 1) << mantissa) + significand, infinity);
  }
  return static_cast<uint16_t>(sign | bits);
}

double widen_float(uint16_t bits, Dtype dtype) {
  const int mantissa = mantissa_bits(dtype);
  const int bias = exponent_bias(dtype);
  const int exponent = (bits & ~kSignBit) >> mantissa;
  const int fraction = bits & ((1 << mantissa) - 1);
  double value;
  if (exponent == top_exponent(dtype)) {
    value = fraction ? NAN : INFINITY;
  } else if (exponent == 0) {  // A subnormal number has no leading 1.
    value = std::ldexp(fraction, 1 - bias - mantissa);
  } else {
    value = std::ldexp(fraction + (1 << mantissa), exponent - bias - mantissa);
  }
  return bits & kSignBit ? -value : value;
}

}  // namespace kilnjit
