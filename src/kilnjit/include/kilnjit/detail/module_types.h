// Stands in for torch's headers in a source of load_inline that only declares functions.
//
// It declares the types that module.h can convert, so the functions get their usual symbols. If the source names
// anything else, it does not compile with this header, and gets torch's.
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
