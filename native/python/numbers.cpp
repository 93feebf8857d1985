#include "python/numbers.h"

#include <climits>
#include <cstdlib>
#include <optional>

#include "core/numbers.h"
#include "python/exporter.h"
#include "python/refusal.h"

namespace kilnjit {
namespace {

// Reads an int without calling into Python, if it fits in one of CPython's 30-bit digits. Nearly all ints do.
bool read_small_int(PyObject* value, long long& out) {
  const auto* number = reinterpret_cast<PyLongObject*>(value);
#if PY_VERSION_HEX >= 0x030c0000
  if (!PyLong_CheckExact(value) || !PyUnstable_Long_IsCompact(number)) return false;
  out = PyUnstable_Long_CompactValue(number);
#else
  if (!PyLong_CheckExact(value) || Py_SIZE(value) < -1 || Py_SIZE(value) > 1) return false;
  out = Py_SIZE(value) * number->ob_digit[0];
#endif
  return true;
}

[[gnu::noinline]] std::optional<long long> read_any_integer(PyObject* value) {
  if (!PyLong_Check(value) && exporter_of(value) != Exporter::integer) return {};
  int overflow;
  const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (number == -1 && PyErr_Occurred()) throw PythonError{};
  return overflow ? std::nullopt : std::optional(number);
}

bool is_real(PyObject* value) {
  if (PyFloat_Check(value) || PyLong_Check(value)) return true;
  const Exporter exporter = exporter_of(value);
  return exporter == Exporter::real || exporter == Exporter::integer || exporter == Exporter::boolean;
}

// Stores an integer or a numpy.longdouble directly as a long double, since a double would lose precision.
// Returns false for any other value, which the caller then converts through a double.
[[gnu::cold]] bool store_long_double(PyObject* value, void* out) {
  if (PyFloat_Check(value)) return false;
  if (PyLong_Check(value) || exporter_of(value) == Exporter::integer) {
    // Python cannot convert an integer to a long double, so the integer is written in hexadecimal and parsed again.
    const Ref digits = own(PyNumber_ToBase(value, 16));
    store(out, std::strtold(PyUnicode_AsUTF8(digits.get()), nullptr));
    return true;
  }
  Py_buffer view;
  if (!PyObject_CheckBuffer(value)) return false;
  if (PyObject_GetBuffer(value, &view, PyBUF_FORMAT) < 0) {
    // NumPy refuses the request for a type that the buffer protocol cannot describe, such as bfloat16.
    PyErr_Clear();
    return false;
  }
  const bool is_long_double = dtype_from_format(view.format, view.itemsize) == Dtype::longdouble;
  if (is_long_double) store(out, fetch<long double>(view.buf));
  PyBuffer_Release(&view);
  return is_long_double;
}

}  // namespace

bool read_integer(PyObject* value, long long low, long long high, long long& out) {
  if (!read_small_int(value, out)) [[unlikely]] {
    const auto number = read_any_integer(value);
    if (!number) return false;
    out = *number;
  }
  return out >= low && out <= high;
}

bool try_pack_small_integer(Dtype dtype, PyObject* value, void* out) {
  long long number;
  return read_small_int(value, number) && try_store_integer(dtype, number, out);
}

void pack_integer(Dtype dtype, PyObject* value, void* out) {
  long long number;
  if (read_integer(value, LLONG_MIN, LLONG_MAX, number) && try_store_integer(dtype, number, out)) return;
  if (!PyLong_Check(value)) {
    const Exporter exporter = exporter_of(value);
    if (exporter == Exporter::boolean) {
      const bool is_true = PyObject_IsTrue(value) == 1;
      store<long long>(out, is_true);
      return;
    }
    if (exporter != Exporter::integer) refuse("type");
  }
  if (dtype != Dtype::uint64) refuse("range");
  // The upper half of uint64's range does not fit a long long.
  const Ref integer = own(PyNumber_Index(value));
  store(out, PyLong_AsUnsignedLongLong(integer.get()));
  if (PyErr_Occurred()) refuse_with_exception("range");
}

void pack_real(Dtype dtype, PyObject* value, void* out) {
  if (!is_real(value)) refuse("type");
  if (dtype == Dtype::longdouble && store_long_double(value, out)) return;
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred()) refuse_with_exception("range");
  store_real(dtype, number, out);
}

void pack_complex(Dtype dtype, PyObject* value, void* out) {
  if (!is_real(value) && exporter_of(value) != Exporter::complex) refuse("type");
  const Py_complex number = PyComplex_AsCComplex(value);
  if (PyErr_Occurred()) refuse_with_exception("range");
  const size_t size = store_real(part_of(dtype), number.real, out);
  store_real(part_of(dtype), number.imag, static_cast<char*>(out) + size);
}

PyObject* unpack_number(const Parameter& type, const void* bytes) {
  if (type.kind == Kind::real) return PyFloat_FromDouble(fetch_real(type.dtype, bytes));
  if (type.kind == Kind::complex) {
    const Dtype part = part_of(type.dtype);
    const char* imaginary = static_cast<const char*>(bytes) + type.size / 2;
    return PyComplex_FromDoubles(fetch_real(part, bytes), fetch_real(part, imaginary));
  }
  using enum Dtype;
  switch (type.dtype) {
    case boolean: return PyBool_FromLong(fetch<uint8_t>(bytes));
    case int8: return PyLong_FromLong(fetch<int8_t>(bytes));
    case int16: return PyLong_FromLong(fetch<int16_t>(bytes));
    case int32: return PyLong_FromLong(fetch<int32_t>(bytes));
    case uint8: return PyLong_FromLong(fetch<uint8_t>(bytes));
    case uint16: return PyLong_FromLong(fetch<uint16_t>(bytes));
    case uint32: return PyLong_FromLong(fetch<uint32_t>(bytes));
    case uint64: return PyLong_FromUnsignedLongLong(fetch<uint64_t>(bytes));
    default: return PyLong_FromLongLong(fetch<int64_t>(bytes));
  }
}

}  // namespace kilnjit
