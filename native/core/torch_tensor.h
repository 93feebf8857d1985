// Reads an at::Tensor without torch's headers. This relies on torch's private layout, which is tested before use.
//
// Callers must hold the GIL, which guards the caches in torch_tensor.cpp.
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
  bool intercepts_access;  // If set, the address must be requested from torch, as for copy-on-write storage.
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

// A sample tensor, with the values that torch's public interface reports for it. Layout tests compare against these.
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

// Looks up torch's functions, and checks StorageImpl's layout against `known`. The functions below may be used only
// after this test has passed. `function_of_torch` is the address of any function in a library that links libtorch.
bool test_layout(void* function_of_torch, const KnownTensor& known);

// Checks the layout of all remaining members. `plain` and `other` must differ in every member, and `plain` must not be
// copy-on-write. Until this test has passed, the functions below call into torch or return false.
bool test_direct_reads(const KnownTensor& plain, const KnownTensor& other);

// Returns a function or a variable that libtorch or its Python bindings export, or null.
void* find_symbol(const char* name);

template <class Function>
bool find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(find_symbol(name));
  return function != nullptr;
}

// Fills in `description`. Returns false if is_lazy_view is true, if torch throws, or if torch lacks toDLPackNonOwning.
bool try_describe(const Tensor& tensor, dlpack::Tensor& description);

// Asks torch whether the tensor is a lazily negated or conjugated view, which DLPack cannot express.
bool is_lazy_view(const Tensor& tensor, const dlpack::Tensor& description);

// Says whether the storage has `bytes` bytes from the tensor's first element on. False for a freed or traced tensor.
bool has_memory(const Tensor& tensor, const dlpack::Tensor& description, int64_t bytes);

// Throws a Refusal if the tensor's storage is too small for its elements.
Array to_array(const Tensor& tensor, const dlpack::Tensor& description);

// Returns true only if it is certain that the tensor requires no gradient and has no forward-mode tangent.
bool is_unknown_to_autograd(const Tensor& tensor);

// Increments the tensor's version counter. Returns false if the caller must ask torch to do so instead.
bool try_bump_version(const Tensor& tensor);

// A snapshot of a tensor's address, shape, strides and dtype. Comparing against it is much faster than try_describe.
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
