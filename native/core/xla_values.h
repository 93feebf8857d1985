// Reads the sizes and scalar arguments of one XLA call. kilnjit/_jax/values.py writes them, and documents the format.
#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "core/frame.h"
#include "core/numbers.h"

namespace kilnjit {

// Call the methods in the order in which they are declared. Each throws a std::exception if the bytes run out.
class XlaValues {
 public:
  explicit XlaValues(std::string_view bytes)
      : rest_(bytes), storage_size_(static_cast<size_t>(read_word())), storage_(storage_size_) {}

  // Reads the shape that the next buffer had at trace time, and says whether it equals `shape`.
  bool next_shape_is(std::span<const int64_t> shape) {
    if (read_word() != std::ssize(shape)) return false;
    for (const int64_t size : shape) {
      if (read_word() != size) return false;
    }
    return true;
  }

  LaunchOptions read_launch() {
    LaunchOptions options;
    options.grid = read_extent();
    options.block = read_extent();
    if (const Extent cluster = read_extent(); cluster[0] != 0) options.cluster = cluster;
    options.shared_bytes = static_cast<unsigned>(read_word());
    options.cooperative = read_word() != 0;
    options.pdl = read_word() != 0;
    return options;
  }

  // Packs the remaining arguments into `frame`. They may point into this XlaValues, so it must outlive their use.
  void read_arguments(const Plan& plan, Frame& frame) {
    while (!rest_.empty()) {
      const auto index = static_cast<size_t>(read_word());
      if (index >= plan.argument_count) refuse_damaged();
      const size_t size = plan.parameters[index].size;
      std::memcpy(frame.packed(index), take(size), size);

      const int64_t target_offset = read_word();
      if (target_offset == kNoTarget) continue;
      const auto offset = static_cast<size_t>(target_offset);
      const auto target_size = static_cast<size_t>(read_word());
      if (offset > storage_size_ || target_size > storage_size_ - offset) refuse_damaged();
      char* target = storage_.data() + offset;
      std::memcpy(target, take(target_size), target_size);
      store(frame.packed(index), target);
    }
  }

 private:
  static constexpr int64_t kNoTarget = -1;

  [[noreturn, gnu::cold]] static void refuse_damaged() {
    throw std::runtime_error("got sizes or scalars that do not match the call that JAX traced.");
  }

  const char* take(size_t size) {
    if (size > rest_.size()) refuse_damaged();
    const char* start = rest_.data();
    rest_.remove_prefix(size);
    return start;
  }

  int64_t read_word() { return fetch<int64_t>(take(sizeof(int64_t))); }

  Extent read_extent() {
    Extent extent;
    for (unsigned& size : extent) size = static_cast<unsigned>(read_word());
    return extent;
  }

  std::string_view rest_;
  const size_t storage_size_;
  const Scratch storage_;
};

}  // namespace kilnjit
