// Stands in for torch's headers in a source of load_inline that only declares functions.
//
// It declares the types that module.h can convert, so the functions get their usual symbols. A source that needs more
// fails to compile, and is then built with torch's real headers.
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
