// Provides aligned memory that lasts as long as one call.
#pragma once

#include <cstddef>
#include <new>

namespace kilnjit {

// A small buffer lies inside the object, and so usually on the stack. A large one is on the heap.
class Scratch {
 public:
  // No parameter may ask for a wider alignment. kilnjit/_cpp/type_table.py refuses one that does.
  static constexpr size_t kAlign = 128;

  explicit Scratch(size_t size) : data_(small_) {
    if (size > sizeof small_) data_ = static_cast<char*>(operator new(size, std::align_val_t{kAlign}));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != small_) operator delete(data_, std::align_val_t{kAlign});
  }

  char* data() const { return data_; }

 private:
  // The pointer comes first, so that a small call touches only neighbouring cache lines.
  char* data_;
  alignas(kAlign) char small_[2048];
};

}  // namespace kilnjit
