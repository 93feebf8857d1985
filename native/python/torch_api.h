// Finds the at::Tensor within a Python tensor, and torch's table of DLPack functions.
#pragma once

#include "core/torch_tensor.h"
#include "python/python.h"

namespace kilnjit {

// Null until test_torch_layout has passed. While it is null, tensors are read by slower Python code.
extern const dlpack::ExchangeApi* torch_api;

// Says whether torch's tensors are laid out as expected. The functions below may be used only after this test passes.
// `probe` is the TorchProbe of kilnjit/_call/torch_probe.py, or None.
bool test_torch_layout(PyObject* probe);

// In a Python tensor, the at::Tensor directly follows the PyObject header.
inline const torch::Tensor& torch_tensor_in(PyObject* object) {
  return *reinterpret_cast<const torch::Tensor*>(object + 1);
}

// Reads a tensor as an Array. Throws a Refusal if it is unreadable, has no memory, or is a lazy view like x.conj().
Array read_torch_tensor(PyObject* object);

// Returns false only if no torch tracer, dispatch mode or function transform is active in this thread. Works even if
// the layout test failed.
bool torch_may_be_tracing();

// Says whether this thread is in the kernel of a torch operator. Works even if the layout test failed.
bool is_in_torch_operator();

// Says whether all the code that reads torch's internal structures directly has passed its run-time test.
bool reads_torch_directly();

}  // namespace kilnjit
