#include "python/torch_api.h"

#include "python/refusal.h"

namespace kilnjit {

const dlpack::ExchangeApi* torch_api = nullptr;

namespace {

// Returns the table for version 1 of DLPack, or null if the capsule has none.
const dlpack::ExchangeApi* exchange_api(PyObject* capsule) {
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

uintptr_t address_field(PyObject* probe, const char* name) {
  return reinterpret_cast<uintptr_t>(as_address(attribute(probe, name).get()));
}

}  // namespace

bool test_torch_layout(PyObject* probe) {
  if (torch_api) return true;
  if (probe == Py_None) return false;
  const dlpack::ExchangeApi* api = exchange_api(attribute(probe, "exchange_api").get());
  if (!api) return false;
  const torch::KnownLayout known{
      .impl = address_field(probe, "impl"),
      .storage = address_field(probe, "storage"),
      .data = address_field(probe, "data"),
      .bytes = as_integer(attribute(probe, "size").get()),
  };
  const Ref tensor = attribute(probe, "tensor");
  if (!torch::test_layout(reinterpret_cast<void*>(api->tensor_from_object), torch_tensor_in(tensor.get()), known))
    return false;
  torch_api = api;
  return true;
}

Array read_torch_tensor(PyObject* object) {
  const torch::Tensor& tensor = torch_tensor_in(object);
  dlpack::Tensor description;
  // The table's function is slower, but it always exists, and it raises torch's own error.
  if (!torch::try_describe(tensor, description) && torch_api->tensor_from_object(object, &description) != 0) {
    refuse_with_exception("unreadable");
  }
  return torch::to_array(tensor, description);
}

}  // namespace kilnjit
