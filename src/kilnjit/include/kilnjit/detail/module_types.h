// Replaces torch's headers when a load_inline source contains only function declarations.
//
// This file forward-declares the types that module.h can convert, which is enough to give the functions their usual
// mangled names. A source that needs anything more fails to compile, and is then built with torch's real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>

#pragma GCC system_header

namespace std {
template <class T, class Allocator = allocator<T>>
class vector;
template <class T>
class optional;
template <class... Types>
class tuple;
}  // namespace std

namespace c10 {
using std::optional;
}

namespace at {
using namespace c10;
class Tensor;
}  // namespace at

namespace torch {
using namespace at;
}
