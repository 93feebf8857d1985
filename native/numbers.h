// Python numbers to C++ values and back.
#pragma once

#include "plan.h"

namespace kilnjit {

// Each refuses what does not fit. An integer takes 8 bytes, of which the callee reads the low ones.
void pack_integer(Dtype dtype, PyObject* value, void* out);
void pack_real(Dtype dtype, PyObject* value, void* out);
void pack_complex(Dtype dtype, PyObject* value, void* out);

// False for all but a small int that fits.
bool pack_short_integer(Dtype dtype, PyObject* value, void* out);

// An int or a NumPy integer within [low, high]. Sets no Python error.
bool read_integer(PyObject* value, long long low, long long high, long long& out);

PyObject* unpack_number(const Parameter& type, const void* bytes);

}  // namespace kilnjit
