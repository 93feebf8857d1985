#include "python/exporter.h"

#include <cstring>
#include <iterator>
#include <unordered_map>

#include "python/read_array.h"
#include "python/torch_api.h"
#include "python/untraced.h"

namespace kilnjit {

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

[[gnu::cold]] Exporter classify(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const Untraced untraced;
  PyObject* has_buffer = type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer ? Py_True : Py_False;
  const Ref answer =
      own(PyObject_CallFunction(imported("kilnjit._call.exporters", "classify").get(), "OO", type, has_buffer));
  const char* name;
  PyObject* probe;
  if (!PyArg_ParseTuple(answer.get(), "sO", &name, &probe)) throw PythonError{};
  Exporter exporter = Exporter::unusual;
  for (size_t i = 0; i < std::size(kNames); ++i)
    if (!std::strcmp(name, kNames[i])) exporter = static_cast<Exporter>(i);
  if (exporter == Exporter::torch && !test_torch_layout(probe)) exporter = Exporter::unusual;
  if (exporter == Exporter::numpy && !test_numpy_layout(probe)) exporter = Exporter::buffer;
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

bool has_last_torch_type(PyObject* object) { return Py_TYPE(object) == torch_type; }

Exporter exporter_of(PyObject* object) {
  if (Py_TYPE(object) != last_type) [[unlikely]]
    look_up(object);
  return last_exporter;
}

}  // namespace kilnjit
