#include "python/exporter.h"

#include <iterator>
#include <unordered_map>

#include "python/description.h"
#include "python/read_array.h"
#include "python/torch_api.h"

namespace kilnjit {

namespace {

constexpr const char* kNames[] = {"torch",  "numpy",   "cupy",    "jax",  "dlpack",  "buffer", "record", "ctypes",
                                  "handle", "integer", "boolean", "real", "complex", "stream", "unusual"};
static_assert(std::size(kNames) == static_cast<size_t>(Exporter::unusual) + 1);

// ctypes makes a new type for each array length, so the cache needs a limit.
constexpr size_t kMaxTypes = 512;

// Caches each type's Exporter. The cache owns a reference to each type, so that no new type can reuse the address. The
// cache is leaked, since threads may still make calls while the process exits.
auto& known = *new std::unordered_map<PyTypeObject*, Exporter>;

// The most recent results, which avoid most cache look-ups.
PyTypeObject* last_type = nullptr;
Exporter last_exporter;
PyTypeObject* last_torch_type = nullptr;
PyTypeObject* last_numpy_type = nullptr;

void forget_types() {
  last_type = nullptr;
  last_torch_type = nullptr;
  last_numpy_type = nullptr;
  // Releasing a type may run Python code that uses the cache, so empty the cache first.
  const auto forgotten = std::exchange(known, {});
  for (const auto& [type, exporter] : forgotten) Py_DECREF(type);
}

[[gnu::cold]] Exporter classify(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const Untraced untraced;
  const bool has_buffer = type->tp_as_buffer && type->tp_as_buffer->bf_getbuffer;
  const Ref answer = call_imported(modules::kExporters, "classify", "OO", type, has_buffer ? Py_True : Py_False);
  const char* name;
  PyObject* probe;
  if (!PyArg_ParseTuple(answer.get(), "sO", &name, &probe)) throw PythonError{};
  Exporter exporter = enum_named<Exporter>(name, kNames);
  if (exporter == Exporter::torch && !test_torch_layout(probe)) exporter = Exporter::unusual;
  if (exporter == Exporter::numpy && !test_numpy_layout(probe)) exporter = Exporter::buffer;
  if (known.size() >= kMaxTypes) forget_types();
  const bool is_new = known.emplace(type, exporter).second;
  if (is_new) Py_INCREF(type);
  return exporter;
}

[[gnu::noinline]] void look_up(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const auto found = known.find(type);
  last_exporter = found != known.end() ? found->second : classify(object);
  last_type = type;
  if (last_exporter == Exporter::torch) last_torch_type = type;
  if (last_exporter == Exporter::numpy) last_numpy_type = type;
}

}  // namespace

bool has_last_torch_type(PyObject* object) { return Py_TYPE(object) == last_torch_type; }

bool has_last_numpy_type(PyObject* object) { return Py_TYPE(object) == last_numpy_type; }

Exporter exporter_of(PyObject* object) {
  if (Py_TYPE(object) != last_type) [[unlikely]]
    look_up(object);
  return last_exporter;
}

}  // namespace kilnjit
