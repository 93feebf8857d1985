#include "core/torch_tensor.h"

#include <dlfcn.h>

#include <exception>

#include "core/errors.h"

namespace kilnjit::torch {
namespace {

// torch's DLPack table calls this too, but first copies the at::Tensor, which takes longer than all the rest of a call.
// Before torch 2.14 this function has no third parameter, and ignores that argument.
void (*to_dlpack)(const Tensor&, dlpack::Tensor*, bool read_only) = nullptr;
bool (*is_negated)(const Tensor&) = nullptr;
bool (*is_conjugated)(const Tensor&) = nullptr;

void* library = nullptr;

template <class Function>
bool find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(find_symbol(name));
  return function != nullptr;
}

bool find_functions(void* function_of_torch) {
  Dl_info place;
  if (!dladdr(function_of_torch, &place)) return false;
  library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  if (!find(to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb")) {
    find(to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
  }
  return find(is_negated, "_ZN2at6native6is_negERKNS_6TensorE") &&
         find(is_conjugated, "_ZN2at6native7is_conjERKNS_6TensorE");
}

}  // namespace

void* find_symbol(const char* name) { return dlsym(library, name); }

bool test_layout(void* function_of_torch, const Tensor& tensor, const KnownLayout& known) {
  if (!find_functions(function_of_torch)) return false;
  // Each pointer is compared with the one that torch reports before it is followed.
  if (reinterpret_cast<uintptr_t>(tensor.impl) != known.impl) return false;
  const StorageImpl* storage = tensor.impl->storage;
  if (reinterpret_cast<uintptr_t>(storage) != known.storage) return false;
  return storage->data == known.data && storage->bytes == known.bytes;
}

bool try_describe(const Tensor& tensor, dlpack::Tensor& description) {
  if (!to_dlpack) return false;
  try {
    to_dlpack(tensor, &description, false);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

bool is_lazy_view(const Tensor& tensor, const dlpack::Tensor& description) {
  return is_negated(tensor) || (description.code == dlpack::kComplex && is_conjugated(tensor));
}

bool has_memory(const Tensor& tensor, const dlpack::Tensor& description, int64_t bytes) {
  const StorageImpl* storage = tensor.impl->storage;
  if (!storage || !storage->data) return false;
  const auto offset = static_cast<int64_t>(description.address() - storage->data);
  return offset + bytes <= storage->bytes;
}

Array to_array(const Tensor& tensor, const dlpack::Tensor& description) {
  const Array array = Array::from_dlpack(description, Framework::torch);
  if (is_lazy_view(tensor, description)) refuse("lazy");
  int64_t span = array.element_count();
  if (span == 0) return array;
  if (array.strides) {
    span = 1;
    for (int axis = 0; axis < array.ndim; ++axis) span += (array.shape[axis] - 1) * array.strides[axis];
  }
  if (!has_memory(tensor, description, span * array.itemsize)) refuse("no_memory");
  return array;
}

}  // namespace kilnjit::torch
