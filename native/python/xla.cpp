// Lets kilnjit/_jax/ffi.py register kilnjit's FFI handlers with XLA, and register the calls that those handlers run.
#include <stdexcept>

#include "core/xla_call.h"
#include "python/description.h"
#include "python/module_parts.h"
#include "python/step.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

// Holds the GIL for a scope. Also works on a thread that Python did not create.
class WithGil {
 public:
  WithGil() : state_(parking_at_exit(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Takes the GIL only for the first launch in a new context, where Python must load the kernel.
LoadedKernel& kernel_in(Kernel& kernel, const ContextScope& context) {
  if (LoadedKernel* loaded = kernel.find(context)) return *loaded;
  const WithGil with_gil;
  try {
    return kernel.in(context);
  } catch (const PythonError&) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const Ref references[] = {Ref(type), Ref(value), Ref(traceback)};
    const Ref text(PyObject_Str(value));
    const char* message = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
    PyErr_Clear();
    throw std::runtime_error(std::string("could not be loaded: ") + (message ? message : "the cause is unknown."));
  }
}

XlaCall::Buffer read_buffer(PyObject* description) {
  XlaCall::Buffer buffer;
  buffer.dtype = dtype_named(as_text(attribute(description, "dtype").get()));
  buffer.itemsize = size_field(description, "itemsize");
  if (const Ref parameter = optional_field(description, "parameter")) buffer.parameter = as_size(parameter.get());
  buffer.is_zeroed = flag_field(description, "is_zeroed");
  return buffer;
}

XlaCall::Map read_map(PyObject* description) {
  const Ref values = own(PySequence_Tuple(attribute(description, "arguments").get()));
  const Ref names = own(PySequence_Tuple(attribute(description, "keyword_names").get()));
  const MapRequest request = read_map_request(PySequence_Fast_ITEMS(values.get()), names.get());
  return {size_field(description, "buffer"), size_field(description, "parameter"), request};
}

// `description` is an XlaCall of kilnjit/_jax/ffi.py.
PyObject* register_call(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    long long key;
    PyObject* description;
    if (!PyArg_ParseTuple(args, "LO", &key, &description)) return nullptr;
    Ref step = attribute(description, "step");
    Call& call = call_of(step.get());
    Kernel& kernel = call.plan.kernel;
    std::optional<int64_t> success;
    if (const Ref value = optional_field(description, "success")) success = as_integer(value.get());
    const bool is_new = register_xla_call(
        key,
        {
            .label = as_text(attribute(description, "label").get()),
            .plan = &call.plan,
            .packed = &call.arguments.frame(),
            .buffers = list_field(description, "buffers", read_buffer),
            .maps = list_field(description, "maps", read_map),
            .stream_parameters = list_field(description, "stream_parameters", as_size),
            .success = success,
            .returns_result = flag_field(description, "returns_result"),
            .kernel_in = [&kernel](const ContextScope& context) -> LoadedKernel& { return kernel_in(kernel, context); },
        });
    if (is_new) step.release();  // Leak the bound call, since a compiled XLA program may run it at any later time.
    Py_RETURN_NONE;
  });
}

Ref capsule_of(xla::Handler handler) { return own(PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr)); }

PyObject* handlers(PyObject*, PyObject*) {
  return guarded([] {
    Ref by_name = own(PyDict_New());
    set_item(by_name, "cpu", capsule_of(run_xla_call_on_cpu));
    set_item(by_name, "gpu", capsule_of(run_xla_call_on_gpu));
    set_item(by_name, "recordable", capsule_of(run_recordable_xla_call_on_gpu));
    return by_name.release();
  });
}

}  // namespace

PyMethodDef xla_functions[] = {
    {"register_xla_call", register_call, METH_VARARGS, "Store a call that JAX traced, for XLA to run by its key."},
    {"xla_handlers", handlers, METH_NOARGS, "Return a dict of kilnjit's XLA FFI handlers, as capsules."},
    {},
};

}  // namespace kilnjit
