#include "core/xla_values.h"

#include <cstring>
#include <stdexcept>

#include "core/numbers.h"

namespace kilnjit {
namespace {

constexpr int64_t kNoTarget = -1;

[[noreturn, gnu::cold]] void refuse_damaged() { throw std::runtime_error("got other values than it was traced with."); }

}  // namespace

XlaValues::XlaValues(std::string_view bytes)
    : rest_(bytes), storage_size_(static_cast<size_t>(read_word())), storage_(storage_size_) {}

const char* XlaValues::take(size_t size) {
  if (size > rest_.size()) refuse_damaged();
  const char* start = rest_.data();
  rest_.remove_prefix(size);
  return start;
}

int64_t XlaValues::read_word() { return fetch<int64_t>(take(sizeof(int64_t))); }

Extent XlaValues::read_extent() {
  Extent extent;
  for (unsigned& size : extent) size = static_cast<unsigned>(read_word());
  return extent;
}

bool XlaValues::next_shape_is(std::span<const int64_t> shape) {
  if (read_word() != std::ssize(shape)) return false;
  for (const int64_t size : shape) {
    if (read_word() != size) return false;
  }
  return true;
}

LaunchOptions XlaValues::read_launch() {
  LaunchOptions options;
  options.grid = read_extent();
  options.block = read_extent();
  if (const Extent cluster = read_extent(); cluster[0] != 0) options.cluster = cluster;
  options.shared_bytes = static_cast<unsigned>(read_word());
  options.cooperative = read_word() != 0;
  options.pdl = read_word() != 0;
  return options;
}

void XlaValues::read_arguments(const Plan& plan, Frame& frame) {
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

}  // namespace kilnjit
