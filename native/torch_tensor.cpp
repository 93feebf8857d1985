#include "torch_tensor.h"

#include <dlfcn.h>

namespace kilnjit {

const dlpack::ExchangeApi* torch_api = nullptr;

namespace {

// The heads of torch's own structures, as far as they are needed.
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

const Tensor& held_tensor(PyObject* object) { return *reinterpret_cast<const Tensor*>(object + 1); }

// The table's function copies its at::Tensor, which takes longer than all the rest of a call, and then calls this.
// Before torch 2.14 it has no third parameter, and ignores the argument.
void (*to_dlpack)(const Tensor&, dlpack::Tensor*, bool read_only) = nullptr;
bool (*is_negated)(const Tensor&) = nullptr;
bool (*is_conjugated)(const Tensor&) = nullptr;

const dlpack::ExchangeApi* exchange_api(PyObject* capsule) {
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

template <class Function>
bool find(void* library, Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

bool find_functions(const dlpack::ExchangeApi& api) {
  Dl_info where;
  if (!dladdr(reinterpret_cast<void*>(api.tensor_from_object), &where)) return false;
  void* library = dlopen(where.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  if (!find(library, to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb"))
    find(library, to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
  return find(library, is_negated, "_ZN2at6native6is_negERKNS_6TensorE") &&
         find(library, is_conjugated, "_ZN2at6native7is_conjERKNS_6TensorE");
}

}  // namespace

bool test_torch_layout(PyObject* probe) {
  if (torch_api) return true;
  PyObject *table, *object;
  unsigned long long impl, storage, data;
  long long bytes;
  if (probe == Py_None) return false;
  if (!PyArg_ParseTuple(probe, "OOKKKL", &table, &object, &impl, &storage, &data, &bytes)) throw PythonError{};
  const dlpack::ExchangeApi* api = exchange_api(table);
  if (!api || !find_functions(*api)) return false;
  // Each pointer is compared with the one that torch reports before it is followed.
  const Tensor& tensor = held_tensor(object);
  if (reinterpret_cast<uintptr_t>(tensor.impl) != impl) return false;
  if (reinterpret_cast<uintptr_t>(tensor.impl->storage) != storage) return false;
  if (tensor.impl->storage->data != data || tensor.impl->storage->bytes != bytes) return false;
  torch_api = api;
  return true;
}

bool read_torch_tensor_quietly(PyObject* tensor, dlpack::Tensor& out) {
  if (!to_dlpack) return false;
  try {
    to_dlpack(held_tensor(tensor), &out, false);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

bool read_torch_tensor(PyObject* tensor, dlpack::Tensor& out) {
  return read_torch_tensor_quietly(tensor, out) || torch_api->tensor_from_object(tensor, &out) == 0;
}

bool is_lazy_view(PyObject* tensor, const dlpack::Tensor& description) {
  const Tensor& held = held_tensor(tensor);
  return is_negated(held) || (description.code == dlpack::kComplex && is_conjugated(held));
}

bool has_memory(PyObject* tensor, const dlpack::Tensor& description, int64_t bytes) {
  const StorageImpl* storage = held_tensor(tensor).impl->storage;
  if (!storage || !storage->data) return false;
  const uintptr_t start = reinterpret_cast<uintptr_t>(description.data) + description.byte_offset;
  return static_cast<int64_t>(start - storage->data) + bytes <= storage->bytes;
}

}  // namespace kilnjit
