#include "exporter.h"

#include <dlfcn.h>

#include <cstring>
#include <iterator>
#include <unordered_map>

#include "untraced.h"

namespace kilnjit {

const dlpack::ExchangeApi* torch_api = nullptr;

namespace {

constexpr const char* kNames[] = {"torch",  "numpy",   "cupy",    "jax",  "dlpack",  "buffer", "record", "ctypes",
                                  "handle", "integer", "boolean", "real", "complex", "stream", "unusual"};
static_assert(std::size(kNames) == static_cast<size_t>(Exporter::unusual) + 1);

// Keys are owned, so that no other type can take their address. ctypes makes a type for each array
// length, hence the limit. Never destroyed: threads may still call while the process exits.
constexpr size_t kMaxTypes = 512;
auto& known = *new std::unordered_map<PyTypeObject*, Exporter>;
PyTypeObject *last_type = nullptr, *torch_type = nullptr;  // The last that was asked about, and the last of torch's.
Exporter last_exporter;

const dlpack::ExchangeApi* exchange_api(PyObject* capsule) {
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

// The table's function copies its at::Tensor, which takes longer than all the rest of a call, and then calls this.
void (*describe_in_place)(const void* tensor, dlpack::Tensor* out) = nullptr;

const void* held_tensor(PyObject* object) { return object + 1; }

bool read_in_place(PyObject* tensor, dlpack::Tensor& out) {
  try {
    return describe_in_place && (describe_in_place(held_tensor(tensor), &out), true);
  } catch (const std::exception&) {  // The table turns it into a Python exception.
    return false;
  }
}

// Only if this torch has that very function, and keeps the at::Tensor, one pointer, right after the object's head.
[[gnu::cold]] void look_for_short_cut(PyObject* tensor) {
  Dl_info where;
  void* library = dladdr(reinterpret_cast<void*>(torch_api->tensor_from_object), &where)
                      ? dlopen(where.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
                      : nullptr;
  void* function = library ? dlsym(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor") : nullptr;
  const Ref implementation(PyObject_GetAttrString(tensor, "_cdata"));
  if (implementation && PyLong_AsVoidPtr(implementation.get()) == *static_cast<void* const*>(held_tensor(tensor)))
    describe_in_place = reinterpret_cast<decltype(describe_in_place)>(function);
  take_exception();
}

[[gnu::cold]] Exporter classify(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const Untraced untraced;
  PyObject* has_buffer = type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer ? Py_True : Py_False;
  const Ref answer = own(PyObject_CallFunction(imported("kilnjit.arrays", "classify").get(), "OO", type, has_buffer));
  const char* name;
  PyObject* table;
  if (!PyArg_ParseTuple(answer.get(), "sO", &name, &table)) throw PythonError{};
  Exporter exporter = Exporter::unusual;
  for (size_t i = 0; i < std::size(kNames); ++i)
    if (!std::strcmp(name, kNames[i])) exporter = static_cast<Exporter>(i);
  if (exporter == Exporter::torch) {
    if (const auto* api = exchange_api(table)) {
      torch_api = api;
      if (!describe_in_place) look_for_short_cut(object);
    } else {
      exporter = Exporter::unusual;
    }
  }
  if (known.size() >= kMaxTypes) {
    last_type = torch_type = nullptr;
    for (const auto& entry : std::exchange(known, {})) Py_DECREF(entry.first);
  }
  if (known.emplace(type, exporter).second) Py_INCREF(type);
  return exporter;
}

[[gnu::noinline]] void look_up(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const auto found = known.find(type);
  last_exporter = found != known.end() ? found->second : classify(object);
  last_type = type;
  if (last_exporter == Exporter::torch) torch_type = type;
}

}  // namespace

bool read_torch_tensor(PyObject* tensor, dlpack::Tensor& out) {
  return read_in_place(tensor, out) || torch_api->tensor_from_object(tensor, &out) == 0;
}

bool read_recent_torch_tensor(PyObject* object, dlpack::Tensor& out) {
  return Py_TYPE(object) == torch_type && read_in_place(object, out) && out.strides;
}

Exporter exporter_of(PyObject* object) {
  if (Py_TYPE(object) != last_type) [[unlikely]]
    look_up(object);
  return last_exporter;
}

}  // namespace kilnjit
