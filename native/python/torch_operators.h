// Makes an operator's torch tensors, and keeps autograd informed of any call.
//
// Each function calls into libtorch if that exports what it needs, and otherwise asks kilnjit/_call/outputs.py.
#pragma once

#include <optional>
#include <span>

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Returns a new tensor on the device of `like`, which describes a torch tensor. Empty if Python must allocate it.
Ref try_new_torch_tensor(const Array& like, std::span<const int64_t> shape, Dtype dtype);

// Says whether autograd tracks a tensor, in either mode. The tensor may be inside a container or a marker.
bool needs_gradient(PyObject* value);

// Does the same for the tensors of one call, and looks at torch's own state only once.
class GradientTest {
 public:
  bool needs_gradient(PyObject* tensor);

 private:
  std::optional<bool> is_forward_mode_on_;
};

// If the array is a torch tensor, tells autograd that it was written, so that a stale saved value is detected.
void note_write(PyObject* array);

}  // namespace kilnjit
