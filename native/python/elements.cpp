// Fills arrays with random data for tuning, and checks whether a call has changed them.
#include <kilnjit/detail/compare.h>

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "python/module_parts.h"

namespace kilnjit {
namespace {

// Encodes `value` as a float of 8 or 16 bits, rounding away from zero.
uint64_t encode_small_float(double value, const Decoder& element, bool has_sign) {
  const uint64_t sign_bit = uint64_t{1} << (8 * element.size - 1);
  uint64_t low = 0;
  uint64_t high = has_sign ? sign_bit - 1 : 2 * sign_bit - 1;
  while (low < high) {  // Binary search: the bit patterns increase with the absolute value, and the NaNs come last.
    const uint64_t middle = (low + high) / 2;
    if (element.read(reinterpret_cast<const char*>(&middle)) < std::abs(value)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return value < 0 && has_sign ? low | sign_bit : low;
}

// Fills `bytes` with random elements. `draw` turns 64 random bits into one element.
template <class Draw>
void fill_with(char* bytes, size_t size, size_t element_size, uint64_t seed, Draw draw) {
  for (size_t offset = 0; offset + element_size <= size; offset += element_size) {
    // SplitMix64, which is several times faster than the C++ library's generators.
    uint64_t bits = seed += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    const uint64_t code = draw(bits ^ bits >> 31);
    switch (element_size) {
      case 1: std::memcpy(bytes + offset, &code, 1); break;
      case 2: std::memcpy(bytes + offset, &code, 2); break;
      case 4: std::memcpy(bytes + offset, &code, 4); break;
      default: std::memcpy(bytes + offset, &code, 8);
    }
  }
}

PyObject* fill_with_reals(PyObject*, PyObject* args) {
  unsigned long long address, size, seed;
  const char* dtype;
  double low, high;
  if (!PyArg_ParseTuple(args, "KKsddK", &address, &size, &dtype, &low, &high, &seed)) return nullptr;
  const Decoder element(name_of(dtype_named(dtype)));
  // If the range includes negative numbers, make one element in 64 exactly zero.
  const auto real = [&](uint64_t bits) {
    return low < 0 && bits % 64 == 0 ? 0 : low + (high - low) * (bits >> 11) * 0x1p-53;
  };
  char* bytes = reinterpret_cast<char*>(address);
  if (element.size == sizeof(double)) {
    fill_with(bytes, size, element.size, seed, [&](uint64_t bits) { return std::bit_cast<uint64_t>(real(bits)); });
  } else if (element.size == sizeof(float)) {
    fill_with(bytes, size, element.size, seed,
              [&](uint64_t bits) { return std::bit_cast<uint32_t>(static_cast<float>(real(bits))); });
  } else {
    // Encoding 8- and 16-bit floats is slow, so encode a small palette once and draw the elements from it.
    uint16_t palette[512];
    const bool has_sign = dtype_named(dtype) != Dtype::float8_e8m0fnu;
    fill_with(reinterpret_cast<char*>(palette), sizeof palette, sizeof *palette, ~seed,
              [&](uint64_t bits) { return encode_small_float(real(bits), element, has_sign); });
    fill_with(bytes, size, element.size, seed, [&](uint64_t bits) { return palette[bits % std::size(palette)]; });
  }
  Py_RETURN_NONE;
}

PyObject* fill_with_integers(PyObject*, PyObject* args) {
  unsigned long long address, size, element_size, limit, seed;
  if (!PyArg_ParseTuple(args, "KKKKK", &address, &size, &element_size, &limit, &seed)) return nullptr;
  if (element_size == 0) return PyErr_Format(PyExc_ValueError, "an element cannot be empty");
  fill_with(reinterpret_cast<char*>(address), size, element_size, seed, [&](uint64_t bits) -> uint64_t {
    if (limit) return bits % limit;
    // Pick the number of significant bits uniformly at random, so that small numbers occur too.
    const int unused_bits = 64 - static_cast<int>(1 + bits % (8 * element_size));
    return static_cast<uint64_t>(static_cast<int64_t>(bits) >> unused_bits);
  });
  if (limit && size >= element_size) {
    const uint64_t largest = limit - 1;
    std::memcpy(reinterpret_cast<char*>(address), &largest, std::min<size_t>(element_size, sizeof largest));
  }
  Py_RETURN_NONE;
}

PyObject* has_new_number(PyObject*, PyObject* args) {
  unsigned long long before_address, after_address, size;
  const char* dtype;
  if (!PyArg_ParseTuple(args, "KKKs", &before_address, &after_address, &size, &dtype)) return nullptr;
  const Decoder element(name_of(dtype_named(dtype)));
  const char* before = reinterpret_cast<const char*>(before_address);
  const char* after = reinterpret_cast<const char*>(after_address);
  for (size_t offset = 0; offset + element.size <= size; offset += element.size) {
    if (std::memcmp(before + offset, after + offset, element.size) == 0) continue;
    const double value = element.read(after + offset);
    if (value != 0 && std::isfinite(value)) Py_RETURN_TRUE;
  }
  Py_RETURN_FALSE;
}

}  // namespace

PyMethodDef elements_functions[] = {
    {"fill_with_reals", fill_with_reals, METH_VARARGS, "Fill memory with random floats of a dtype, within a range."},
    {"fill_with_integers", fill_with_integers, METH_VARARGS,
     "Fill memory with random integers below a limit. The first element is limit - 1. A limit of 0 means no limit."},
    {"has_new_number", has_new_number, METH_VARARGS,
     "Given a buffer's old and new contents, say whether any element changed to a finite, non-zero value."},
    {}};

}  // namespace kilnjit
