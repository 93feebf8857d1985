// Makes an operator's torch tensors, and keeps autograd informed of any call.
//
// Each function calls into libtorch if that exports what it needs, and otherwise asks kilnjit/_call/outputs.py.
#pragma once

#include <optional>
#include <span>

#include "core/array.h"
#include "python/python.h"

namespace kilnjit {

// Returns a new tensor on the device of `like`, which describes a torch tensor. It is empty if Python must make it.
Ref try_new_torch_tensor(const Array& like, std::span<const int64_t> shape, Dtype dtype);

// Says whether autograd is following a tensor, in either mode. The tensor may be within a dict, a tuple or a marker.
bool needs_gradient(PyObject* value);

// Does the same for the tensors of one call, and looks at torch's own state only once.
class GradientTest {
 public:
  bool needs_gradient(PyObject* tensor);

 private:
  std::optional<bool> is_forward_mode_on_;
};

// Tells autograd that an array has been written, so that it can refuse a stale saved value. Others than torch's
// tensors are ignored.
void note_write(PyObject* array);

}  // namespace kilnjit
