// Collects the torch tensors of one call. torch cannot see kilnjit's calls, so this code tells torch which tensors are
// written, and refuses a call that autograd or a tracer would need to record. This code calls libtorch directly if it
// can, and otherwise goes through kilnjit/_call/outputs.py.
#pragma once

#include <memory>

#include "python/python.h"

namespace kilnjit {

// The use is `unknown` for a tensor map or a const DLTensor, whose type does not say whether the array is written.
enum class Use : uint8_t { read, written, unknown };

class TorchTensors {
 public:
  TorchTensors() {}
  TorchTensors(const TorchTensors&) = delete;

  // `index` is the position of the argument or field. No reference is taken, since the argument keeps the tensor alive.
  void add(PyObject* tensor, size_t index, Use use) {
    if (count_ == capacity_) [[unlikely]]
      grow();
    items_[count_++] = {tensor, static_cast<uint32_t>(index), use};
    has_any_ = true;
  }

  // Use this for a tensor of a `kj.op`. The op handles gradients and versions, so before_call only checks for a tracer.
  void add_declared() { has_any_ = true; }

  // Refuses the call if autograd or a tracer would need to record it. Otherwise increments the version of each tensor
  // that the call may write. This must precede the call, because a function may write and then throw.
  void before_call() const {
    if (has_any_) inform_torch();
  }

 private:
  struct Item {
    PyObject* tensor;
    uint32_t index;
    Use use;
  };
  static constexpr uint32_t kInlineCount = 8;

  [[gnu::cold]] void grow();
  void inform_torch() const;

  Item* items_ = inline_;
  uint32_t count_ = 0;
  uint32_t capacity_ = kInlineCount;
  bool has_any_ = false;
  std::unique_ptr<Item[]> on_heap_;
  Item inline_[kInlineCount];
};

// Says whether the object is a torch tensor, even if only Python code can read it.
bool is_torch_tensor(PyObject* object);

// Says whether reverse- or forward-mode autograd tracks the tensor, even inside a container or kilnjit.pointer.
bool needs_gradient(PyObject* value);

// If the array is a torch tensor, increments its version, so that autograd can detect that a saved value is stale.
void note_write(PyObject* array);

// Call before copying an array's elements into an argument. Throws if autograd or a tracer must record the copy.
void check_copy_of(PyObject* array);

}  // namespace kilnjit
