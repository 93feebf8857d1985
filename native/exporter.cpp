#include "exporter.h"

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
PyTypeObject* last_type = nullptr;
Exporter last_exporter;

const dlpack::ExchangeApi* exchange_api(PyObject* capsule) {
  auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  return api && api->tensor_from_object ? api : nullptr;
}

[[gnu::cold]] Exporter classify(PyTypeObject* type) {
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
    if (const auto* api = exchange_api(table))
      torch_api = api;
    else
      exporter = Exporter::unusual;
  }
  if (known.size() >= kMaxTypes) {
    last_type = nullptr;
    for (const auto& entry : std::exchange(known, {})) Py_DECREF(entry.first);
  }
  if (known.emplace(type, exporter).second) Py_INCREF(type);
  return exporter;
}

}  // namespace

Exporter exporter_of(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (type != last_type) {
    const auto found = known.find(type);
    last_exporter = found != known.end() ? found->second : classify(type);
    last_type = type;
  }
  return last_exporter;
}

}  // namespace kilnjit
