// Converts Python numbers to C++ values, and back.
#pragma once

#include "core/plan.h"
#include "python/python.h"

namespace kilnjit {

// These write the C++ value to `out`. They throw a Refusal if `value` has the wrong type or is out of range.
void pack_integer(Dtype dtype, PyObject* value, void* out);
void pack_real(Dtype dtype, PyObject* value, void* out);
void pack_complex(Dtype dtype, PyObject* value, void* out);

// The fast path of pack_integer. Returns false for anything but a small int that fits.
bool try_pack_small_integer(Dtype dtype, PyObject* value, void* out);

// Returns false unless the value is an int or a NumPy integer from `low` to `high`.
bool read_integer(PyObject* value, long long low, long long high, long long& out);

PyObject* unpack_number(const Parameter& type, const void* bytes);

}  // namespace kilnjit
