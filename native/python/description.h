// Helpers for reading attributes of the Python objects that describe calls and operators to the native code.
#pragma once

#include <cstring>
#include <vector>

#include "python/python.h"

namespace kilnjit {

// Converts a name to an enumerator. `names` lists the enumerators' names in order.
template <class Enum, size_t N>
Enum enum_named(const char* name, const char* const (&names)[N]) {
  for (size_t i = 0; i < N; ++i) {
    if (std::strcmp(name, names[i]) == 0) return static_cast<Enum>(i);
  }
  fail("LoadError", "kilnjit's compiled extension module does not know the name '%s'. Reinstall kilnjit.", name);
}

template <class Enum, size_t N>
Enum enum_field(PyObject* object, const char* field, const char* const (&names)[N]) {
  const Ref name = attribute(object, field);
  return enum_named<Enum>(as_text(name.get()), names);
}

inline uint32_t as_size(PyObject* integer) { return static_cast<uint32_t>(as_integer(integer)); }
inline uint32_t size_field(PyObject* object, const char* field) { return as_size(attribute(object, field).get()); }

inline bool flag_field(PyObject* object, const char* field) { return is_true(attribute(object, field).get()); }

inline Ref optional_field(PyObject* object, const char* field) {
  Ref value = attribute(object, field);
  return value.get() == Py_None ? Ref() : std::move(value);
}

template <class Read>
auto list_field(PyObject* object, const char* field, Read&& read) {
  std::vector<decltype(read(object))> results;
  for (const Ref& item : items_of(attribute(object, field).get())) results.push_back(read(item.get()));
  return results;
}

}  // namespace kilnjit
