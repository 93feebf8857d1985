// Reads an at::Tensor without torch's headers. This relies on torch's private layout, so that is tested first.
//
// The callers hold the GIL, which guards what this file learns about tensors.
#pragma once

#include <cstddef>

#include "core/array.h"
#include "core/dlpack_abi.h"

namespace kilnjit::torch {

// The leading members of torch's own structures, up to the last one that is needed.
struct StorageImpl {
  void* header[2];
  uintptr_t data;
  void* rest_of_data_pointer[3];
  int64_t bytes;
  bool other_flags[3];
  bool intercepts_access;  // If set, only torch can give the address, as for copy-on-write storage.
};
struct VersionCounter {
  void* header[2];
  uint32_t version;
};
struct TensorImpl {
  void* header[2];
  const StorageImpl* storage;
  const void* autograd_state;
  const void* extra_state;
  VersionCounter* version_counter;  // An inference tensor has none.
};
struct Tensor {
  const TensorImpl* impl;
};

// The last members of a TensorImpl. Their offset depends on the version of torch.
struct Metadata {
  static constexpr size_t kInlineRank = 5;

  size_t rank;
  int64_t shape[kInlineRank];  // For a higher rank, the shape and the strides are elsewhere.
  int64_t strides[kInlineRank];
  int64_t storage_offset;
  int64_t element_count;
  uint64_t dtype_device_and_flags;
  uint64_t dispatch_keys;
};

// What torch's public interface reports about one tensor.
struct KnownTensor {
  const Tensor* tensor;
  uintptr_t impl;
  uintptr_t storage;
  uintptr_t data;
  int64_t bytes;
  int64_t storage_offset;
  uint64_t dispatch_keys;
  int64_t version;
  bool has_autograd_state;
  bool is_copied_on_write;
};

// Finds torch's functions, and checks the layout of the storage against a known tensor. The functions below may be used
// only once this has returned true. `function_of_torch` is any function in a library that links libtorch.
bool test_layout(void* function_of_torch, const KnownTensor& known);

// Checks all the other members against two tensors that differ in each of them. Until this has passed, the functions
// below ask torch or return false. `plain` must not be copy-on-write.
bool test_direct_reads(const KnownTensor& plain, const KnownTensor& other);

// Returns a function or a variable that libtorch or its Python bindings export, or null.
void* find_symbol(const char* name);

template <class Function>
bool find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(find_symbol(name));
  return function != nullptr;
}

// Returns false for a lazy view, if torch refuses, or if this version of torch does not export toDLPackNonOwning.
bool try_describe(const Tensor& tensor, dlpack::Tensor& description);

// DLPack cannot say that a view is lazily negated or conjugated, so torch is asked.
bool is_lazy_view(const Tensor& tensor, const dlpack::Tensor& description);

// Says whether the storage has `bytes` bytes from the tensor's first element on. A freed or traced tensor has none.
bool has_memory(const Tensor& tensor, const dlpack::Tensor& description, int64_t bytes);

// Refuses a tensor whose storage is too small for its elements.
Array to_array(const Tensor& tensor, const dlpack::Tensor& description);

// Returns true only if the tensor can neither require a gradient nor have a tangent.
bool is_unknown_to_autograd(const Tensor& tensor);

// Increments the version counter. Returns false if the caller must ask torch to do it.
bool try_bump_version(const Tensor& tensor);

// A snapshot of everything that locates a tensor's elements. Comparing it is much faster than describing the tensor.
class Fingerprint {
 public:
  Fingerprint() = default;  // Matches no tensor.
  explicit Fingerprint(const Tensor& tensor);

  // Returns true only if the tensor is unchanged.
  bool matches(const Tensor& tensor) const;

 private:
  uintptr_t data_ = 0;
  int64_t bytes_ = 0;
  Metadata metadata_{};
};

}  // namespace kilnjit::torch
