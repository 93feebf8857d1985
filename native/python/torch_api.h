// Finds the at::Tensor within a Python tensor, and torch's table of DLPack functions.
#pragma once

#include "core/torch_tensor.h"
#include "python/python.h"

namespace kilnjit {

// Null until test_torch_layout has passed. Until then, Python reads the tensors.
extern const dlpack::ExchangeApi* torch_api;

// Says whether torch's tensors are laid out as expected. The functions below may be used only if they are.
// `probe` is the TorchProbe of kilnjit/_call/torch_probe.py, or None.
bool test_torch_layout(PyObject* probe);

// The at::Tensor directly follows the object's header.
inline const torch::Tensor& torch_tensor_in(PyObject* object) {
  return *reinterpret_cast<const torch::Tensor*>(object + 1);
}

// Refuses a tensor that cannot be passed.
Array read_torch_tensor(PyObject* object);

// Returns false only if this thread has no trace, dispatch mode or transform. Works even if the layout test failed.
bool torch_may_be_tracing();

// Says whether this thread is in the kernel of a torch operator. Works even if the layout test failed.
bool is_in_torch_operator();

// Says whether every direct read of torch's structures has passed its test.
bool reads_torch_directly();

}  // namespace kilnjit
