// Defines Dtype, an array's element type, and converts dtype names, DLPack codes and buffer formats to a Dtype.
#pragma once

#include <cstdint>

namespace kilnjit {

enum class Dtype : uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  longdouble,
  complex32,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  address,  // ctypes pointers
  record,   // structures and untyped bytes
  swapped,  // any number in the other byte order
  object,   // Python objects, which no parameter takes
  none,     // Python's None, passed for an optional input of a `kilnjit.op`
  other,
};

using DtypeSet = uint32_t;
constexpr DtypeSet bit(Dtype dtype) { return DtypeSet{1} << static_cast<int>(dtype); }
constexpr DtypeSet kAnyDtype = ~bit(Dtype::object);

const char* name_of(Dtype dtype);
Dtype dtype_named(const char* name);
Dtype dtype_from_dlpack(unsigned code, unsigned bits, unsigned lanes);
// Returns DLPack's type code, or -1 if DLPack has none for the dtype.
int dlpack_code_of(Dtype dtype);
// `format` is a format string of Python's buffer protocol, such as "<f".
Dtype dtype_from_format(const char* format, long itemsize);

// Returns the bits of the nearest float16 or bfloat16. Rounds only once, with ties to even.
uint16_t narrow_float(double value, Dtype dtype);
// Decodes the bits of a float16 or bfloat16.
double widen_float(uint16_t bits, Dtype dtype);

}  // namespace kilnjit
