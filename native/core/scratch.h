// Provides aligned memory that lasts as long as one call.
#pragma once

#include <cstddef>
#include <new>

namespace kilnjit {

// A small buffer is stored inline, and so usually on the stack. A large buffer is allocated on the heap.
class Scratch {
 public:
  // The largest supported alignment. kilnjit/_cpp/type_table.py refuses a parameter that needs more.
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
  // `data_` is declared before the buffer, so that a call with few arguments touches only adjacent cache lines.
  char* data_;
  alignas(kAlign) char small_[2048];
};

}  // namespace kilnjit
