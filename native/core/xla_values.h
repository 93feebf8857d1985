// Reads the sizes and the numbers of one call from XLA. kilnjit/_jax/jax_values.py writes them, and has their format.
#pragma once

#include <span>
#include <string_view>

#include "core/frame.h"

namespace kilnjit {

// The caller reads the parts in the order of these methods. Each throws a std::exception if the bytes end too soon.
class XlaValues {
 public:
  explicit XlaValues(std::string_view bytes);

  // Says whether the next buffer was traced with this shape.
  bool next_shape_is(std::span<const int64_t> shape);
  LaunchOptions read_launch();
  // An argument may point into this object afterwards.
  void read_arguments(const Plan& plan, Frame& frame);

 private:
  const char* take(size_t size);
  int64_t read_word();
  Extent read_extent();

  std::string_view rest_;
  const size_t storage_size_;
  const Scratch storage_;
};

}  // namespace kilnjit
