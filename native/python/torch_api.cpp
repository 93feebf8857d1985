#include "python/torch_api.h"

#include "python/description.h"
#include "python/refusal.h"

namespace kilnjit {

const dlpack::ExchangeApi* torch_api = nullptr;

namespace {

// torch's thread-local included and excluded dispatch keys. Each set is stored as a difference from its default.
struct ThreadKeys {
  uint64_t included;
  uint64_t excluded;
};
constexpr const char* kThreadKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";

bool can_read_thread_keys = false;
uint64_t usual_thread_keys = 0;
uint64_t autograd_key = 0;

// Returns torch's table of functions for DLPack version 1, or null if the capsule has no such table.
const dlpack::ExchangeApi* exchange_api(PyObject* capsule) {
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

uintptr_t word_field(PyObject* object, const char* name) {
  return reinterpret_cast<uintptr_t>(as_address(attribute(object, name).get()));
}

// `probe` is a Python object that holds sample tensors and keeps them alive. Reads the known facts about sample `name`.
torch::KnownTensor known_tensor(PyObject* probe, const char* name) {
  const Ref known = attribute(probe, name);
  return {
      .tensor = &torch_tensor_in(attribute(known.get(), "tensor").get()),
      .impl = word_field(known.get(), "impl"),
      .storage = word_field(known.get(), "storage"),
      .data = word_field(known.get(), "data"),
      .bytes = as_integer(attribute(known.get(), "size").get()),
      .storage_offset = as_integer(attribute(known.get(), "storage_offset").get()),
      .dispatch_keys = word_field(known.get(), "dispatch_keys"),
      .version = as_integer(attribute(known.get(), "version").get()),
      .has_autograd_state = flag_field(known.get(), "requires_grad"),
      .is_copied_on_write = flag_field(known.get(), "is_copied_on_write"),
  };
}

const ThreadKeys& thread_keys() {
  thread_local const ThreadKeys* keys = nullptr;
  if (!keys) [[unlikely]]
    keys = static_cast<const ThreadKeys*>(torch::find_symbol(kThreadKeys));
  return *keys;
}

uint64_t added_thread_keys() { return thread_keys().included & ~usual_thread_keys; }

// Enables a dispatch key through torch's public interface, and checks that the change is visible in ThreadKeys.
bool test_thread_keys(PyObject* probe) {
  if (!torch::find_symbol(kThreadKeys)) return false;
  usual_thread_keys = word_field(probe, "usual_keys");
  autograd_key = word_field(probe, "autograd_key");
  const uint64_t key = word_field(probe, "guarded_key");
  const Ref guard = attribute(probe, "key_guard");
  const uint64_t before = added_thread_keys();
  own(PyObject_CallMethod(guard.get(), "__enter__", nullptr));
  const uint64_t within = added_thread_keys();
  own(PyObject_CallMethod(guard.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  return within == (before | key);
}

}  // namespace

bool test_torch_layout(PyObject* probe) {
  if (torch_api) return true;
  if (probe == Py_None) return false;
  const dlpack::ExchangeApi* api = exchange_api(attribute(probe, "exchange_api").get());
  if (!api) return false;
  const torch::KnownTensor plain = known_tensor(probe, "plain");
  if (!torch::test_layout(reinterpret_cast<void*>(api->tensor_from_object), plain)) return false;
  if (attribute(probe, "other").get() != Py_None) {
    const bool has_direct_reads = torch::test_direct_reads(plain, known_tensor(probe, "other"));
    can_read_thread_keys = has_direct_reads && test_thread_keys(probe);
  }
  torch_api = api;
  return true;
}

Array read_torch_tensor(PyObject* object) {
  const torch::Tensor& tensor = torch_tensor_in(object);
  dlpack::Tensor description;
  if (!torch::try_describe(tensor, description)) {
    // Fall back to torch's DLPack function. It is slower, but it always exists, and it raises torch's own error.
    if (torch_api->tensor_from_object(object, &description) != 0) refuse_with_exception("unreadable");
    if (torch::is_lazy_view(tensor, description)) refuse("lazy");
  }
  return torch::to_array(tensor, description);
}

bool torch_may_be_tracing() { return !can_read_thread_keys || added_thread_keys() != 0; }

bool is_in_torch_operator() {
  if (!can_read_thread_keys) return is_true(call_imported(modules::kOutputs, "is_in_operator").get());
  // torch excludes the autograd key inside an operator, but also in inference mode. Only inference mode also turns off
  // a key that is included by default, so test that too.
  return (thread_keys().excluded & autograd_key) && !(thread_keys().included & usual_thread_keys);
}

bool reads_torch_directly() { return can_read_thread_keys; }

}  // namespace kilnjit
