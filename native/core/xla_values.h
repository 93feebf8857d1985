// Reads the sizes and numbers of one XLA call. kilnjit/_jax/values.py writes them, and documents the format.
#pragma once

#include <span>
#include <string_view>

#include "core/frame.h"

namespace kilnjit {

// Call the methods in the order in which they are declared. Each throws a std::exception if the bytes run out.
class XlaValues {
 public:
  explicit XlaValues(std::string_view bytes);

  // Says whether the next buffer was traced with this shape.
  bool next_shape_is(std::span<const int64_t> shape);
  LaunchOptions read_launch();
  // The packed arguments may point into this object, so it must outlive them.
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
