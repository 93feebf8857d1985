// Reads a torch tensor without running Python. It reaches into torch, so it tests itself before its first use.
#pragma once

#include "dlpack_abi.h"
#include "python.h"

namespace kilnjit {

// Null until the self-test has passed. Until then, kilnjit.arrays reads tensors in Python.
extern const dlpack::ExchangeApi* torch_api;

// `probe` is what kilnjit.arrays.torch_probe returns. Returns whether the functions below may be used.
bool test_torch_layout(PyObject* probe);

// Describes a tensor as torch's DLPack table does. False, with a Python exception set, if torch refuses.
bool read_torch_tensor(PyObject* tensor, dlpack::Tensor& out);

// The same, but it sets no exception, and may return false for a tensor that read_torch_tensor can read.
bool read_torch_tensor_quietly(PyObject* tensor, dlpack::Tensor& out);

// DLPack cannot say that a view is lazily negated or conjugated.
bool is_lazy_view(PyObject* tensor, const dlpack::Tensor& description);

// Whether the tensor's storage has this many bytes from its first element on. A freed or traced one has not.
bool has_memory(PyObject* tensor, const dlpack::Tensor& description, int64_t bytes);

}  // namespace kilnjit
