// Reads an at::Tensor without torch's headers. This relies on torch's private layout, so it must be tested first.
#pragma once

#include "core/array.h"
#include "core/dlpack_abi.h"

namespace kilnjit::torch {

// These are the first members of torch's own structures, as far as they are needed.
struct StorageImpl {
  void* header[2];
  uintptr_t data;
  void* rest_of_data_pointer[3];
  int64_t bytes;
};
struct TensorImpl {
  void* header[2];
  const StorageImpl* storage;
};
struct Tensor {
  const TensorImpl* impl;
};

// This is what torch's public interface reports about one tensor.
struct KnownLayout {
  uintptr_t impl;
  uintptr_t storage;
  uintptr_t data;
  int64_t bytes;
};

// Finds torch's functions, and compares the structures above with a tensor whose layout is known. The functions below
// may be used only once this has returned true. `function_of_torch` is any function in a library that links libtorch.
bool test_layout(void* function_of_torch, const Tensor& tensor, const KnownLayout& known);

// Returns a function that libtorch or its Python bindings export, or null.
void* find_symbol(const char* name);

// Returns false if torch refuses, or if this version of torch does not export toDLPackNonOwning.
bool try_describe(const Tensor& tensor, dlpack::Tensor& description);

// DLPack cannot say that a view is lazily negated or conjugated, so torch is asked.
bool is_lazy_view(const Tensor& tensor, const dlpack::Tensor& description);

// Says whether the storage has `bytes` bytes from the tensor's first element on. A freed or traced tensor has none.
bool has_memory(const Tensor& tensor, const dlpack::Tensor& description, int64_t bytes);

// Refuses a tensor whose memory does not hold its values.
Array to_array(const Tensor& tensor, const dlpack::Tensor& description);

}  // namespace kilnjit::torch
