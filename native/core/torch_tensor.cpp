#include "core/torch_tensor.h"

#include <dlfcn.h>

#include <atomic>
#include <exception>

#include "core/errors.h"

namespace kilnjit::torch {
namespace {

// at::toDLPackNonOwning. We call it directly, because torch's DLPack API first copies the at::Tensor handle, which is
// slower than the rest of a kilnjit call. Before torch 2.14 there is no third parameter, and passing one is harmless.
void (*to_dlpack)(const Tensor&, dlpack::Tensor*, bool read_only) = nullptr;
bool (*is_negated)(const Tensor&) = nullptr;
bool (*is_conjugated)(const Tensor&) = nullptr;

void* library = nullptr;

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

// The offset of the Metadata in a TensorImpl, or 0 until test_direct_reads has passed.
size_t metadata_offset = 0;

// Caches a tensor's DLPack dtype and device. They are the same for all tensors with the same torch dtype, device, flags
// and dispatch keys, so torch is asked only once for each combination.
struct TensorKind {
  uint64_t dtype_device_and_flags;
  uint64_t dispatch_keys;
  int32_t device_type, device_id;
  uint8_t code, bits;
  uint16_t lanes;
  uint32_t itemsize;
};
constexpr int kKindBits = 8;
TensorKind tensor_kinds[1 << kKindBits];

TensorKind& place_for(const Metadata& metadata) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return tensor_kinds[(metadata.dtype_device_and_flags ^ metadata.dispatch_keys) * kGoldenRatio >> (64 - kKindBits)];
}

const Metadata& metadata_at(const Tensor& tensor, size_t offset) {
  return *reinterpret_cast<const Metadata*>(reinterpret_cast<const char*>(tensor.impl) + offset);
}

// Returns null unless the tensor's address and sizes can be read without torch's help.
const Metadata* readable_metadata(const Tensor& tensor) {
  const StorageImpl* storage = tensor.impl->storage;
  if (!metadata_offset || !storage || !storage->data || storage->intercepts_access) return nullptr;
  const Metadata& metadata = metadata_at(tensor, metadata_offset);
  return metadata.rank <= Metadata::kInlineRank && metadata.element_count > 0 ? &metadata : nullptr;
}

bool agrees_with(const Metadata& metadata, const StorageImpl& storage, const dlpack::Tensor& description) {
  const int64_t itemsize = description.bits * description.lanes / 8;
  return metadata.rank == static_cast<size_t>(description.ndim) && metadata.shape == description.shape &&
         metadata.strides == description.strides &&
         storage.data + metadata.storage_offset * itemsize == description.address();
}

bool ask_torch(const Tensor& tensor, dlpack::Tensor& description) {
  if (!to_dlpack) return false;
  try {
    to_dlpack(tensor, &description, false);
    return !is_lazy_view(tensor, description);
  } catch (const std::exception&) {
    return false;
  }
}

[[gnu::noinline]] bool describe_and_learn(const Tensor& tensor, dlpack::Tensor& description) {
  if (!ask_torch(tensor, description)) return false;
  const Metadata* metadata = readable_metadata(tensor);
  const uint32_t element_bits = description.bits * description.lanes;
  if (!metadata || element_bits % 8 != 0 || !agrees_with(*metadata, *tensor.impl->storage, description)) return true;
  place_for(*metadata) = {
      .dtype_device_and_flags = metadata->dtype_device_and_flags,
      .dispatch_keys = metadata->dispatch_keys,
      .device_type = description.device_type,
      .device_id = description.device_id,
      .code = description.code,
      .bits = description.bits,
      .lanes = description.lanes,
      .itemsize = element_bits / 8,
  };
  return true;
}

// Checks our guess at the storage's layout. Dereferences a pointer only once it matches the address that torch reports.
bool has_known_storage(const KnownTensor& known) {
  if (reinterpret_cast<uintptr_t>(known.tensor->impl) != known.impl) return false;
  const StorageImpl* storage = known.tensor->impl->storage;
  if (reinterpret_cast<uintptr_t>(storage) != known.storage) return false;
  return storage->data == known.data && storage->bytes == known.bytes;
}

// Checks our guess at the rest of the layout. Dereferences `version_counter` only once its neighbours have matched.
bool has_known_members(const KnownTensor& known, size_t offset) {
  if (!has_known_storage(known)) return false;
  const TensorImpl& impl = *known.tensor->impl;
  const Metadata& metadata = metadata_at(*known.tensor, offset);
  if (metadata.storage_offset != known.storage_offset || metadata.dispatch_keys != known.dispatch_keys) return false;
  if (impl.storage->intercepts_access != known.is_copied_on_write) return false;
  if ((impl.autograd_state != nullptr) != known.has_autograd_state || impl.extra_state) return false;
  return impl.version_counter && impl.version_counter->version == known.version;
}

}  // namespace

void* find_symbol(const char* name) { return dlsym(library, name); }

bool test_layout(void* function_of_torch, const KnownTensor& known) {
  return find_functions(function_of_torch) && has_known_storage(known);
}

bool test_direct_reads(const KnownTensor& plain, const KnownTensor& other) {
  dlpack::Tensor description;
  if (!ask_torch(*plain.tensor, description)) return false;
  // `description.shape` points into the Metadata, so it gives the Metadata's offset. That offset must be at most two
  // words past the members that our TensorImpl declares.
  const size_t offset = reinterpret_cast<uintptr_t>(description.shape) - offsetof(Metadata, shape) - plain.impl;
  if (offset < sizeof(TensorImpl) || offset > sizeof(TensorImpl) + 2 * sizeof(void*)) return false;
  const Metadata& metadata = metadata_at(*plain.tensor, offset);
  if (!agrees_with(metadata, *plain.tensor->impl->storage, description)) return false;
  if (metadata.element_count != Array::from_dlpack(description, Framework::torch).element_count()) return false;
  if (!has_known_members(plain, offset) || !has_known_members(other, offset)) return false;
  metadata_offset = offset;
  return true;
}

bool try_describe(const Tensor& tensor, dlpack::Tensor& description) {
  const Metadata* metadata = readable_metadata(tensor);
  if (!metadata) [[unlikely]]
    return describe_and_learn(tensor, description);
  const TensorKind& kind = place_for(*metadata);
  const bool is_known =
      kind.dtype_device_and_flags == metadata->dtype_device_and_flags && kind.dispatch_keys == metadata->dispatch_keys;
  if (!is_known) [[unlikely]]
    return describe_and_learn(tensor, description);
  description = {
      .data = reinterpret_cast<void*>(tensor.impl->storage->data + metadata->storage_offset * kind.itemsize),
      .device_type = kind.device_type,
      .device_id = kind.device_id,
      .ndim = static_cast<int32_t>(metadata->rank),
      .code = kind.code,
      .bits = kind.bits,
      .lanes = kind.lanes,
      .shape = const_cast<int64_t*>(metadata->shape),
      .strides = const_cast<int64_t*>(metadata->strides),
      .byte_offset = 0,
  };
  return true;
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
  if (array.element_count() > 0 && !has_memory(tensor, description, array.reach())) refuse("no_memory");
  return array;
}

bool is_unknown_to_autograd(const Tensor& tensor) { return metadata_offset && !tensor.impl->autograd_state; }

bool try_bump_version(const Tensor& tensor) {
  if (!metadata_offset) return false;
  VersionCounter* counter = tensor.impl->version_counter;
  if (!counter) return true;  // Only an inference tensor has no counter, and autograd never saves one.
  // An atomic increment would add 4% to a call's time. A race may lose one increment, but the version still changes.
  const std::atomic_ref version(counter->version);
  version.store(version.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  return true;
}

Fingerprint::Fingerprint(const Tensor& tensor) {
  const Metadata* metadata = readable_metadata(tensor);
  if (!metadata) return;
  data_ = tensor.impl->storage->data;
  bytes_ = tensor.impl->storage->bytes;
  metadata_ = *metadata;
}

bool Fingerprint::matches(const Tensor& tensor) const {
  const StorageImpl* storage = tensor.impl->storage;
  if (!data_ || !storage || storage->data != data_ || storage->bytes != bytes_) return false;
  if (storage->intercepts_access) return false;
  const Metadata& now = metadata_at(tensor, metadata_offset);
  if (now.rank != metadata_.rank || now.storage_offset != metadata_.storage_offset) return false;
  for (size_t axis = 0; axis < now.rank; ++axis) {
    if (now.shape[axis] != metadata_.shape[axis] || now.strides[axis] != metadata_.strides[axis]) return false;
  }
  return now.dtype_device_and_flags == metadata_.dtype_device_and_flags && now.dispatch_keys == metadata_.dispatch_keys;
}

}  // namespace kilnjit::torch
