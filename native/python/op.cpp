// Defines the base class of kilnjit.Op.
#include "core/cuda/table.h"
#include "core/overlap.h"
#include "python/module_parts.h"
#include "python/op_call.h"
#include "python/stream.h"

namespace kilnjit {
namespace {

struct OperatorObject {
  PyObject header;
  vectorcallfunc vectorcall;
  Operator* state;
};

PyTypeObject operator_type =
    make_type("kilnjit._core.Operator", sizeof(OperatorObject), Py_TPFLAGS_BASETYPE,
              "Checks the arguments, allocates the outputs, and calls the matching template instance.");

OperatorObject& as_operator(PyObject* self) { return *reinterpret_cast<OperatorObject*>(self); }

Operator& state_of(PyObject* self) {
  if (!as_operator(self).state) fail("ArgumentError", "this Op is not initialised. Use kilnjit.op().");
  return *as_operator(self).state;
}

[[gnu::noinline]] PyObject* call_through_jax(PyObject* self, const VectorArguments& given) {
  const Untraced untraced;
  const Ref method = attribute(self, "_call_through_jax");
  PyObject* result = PyObject_Vectorcall(method.get(), given.values, given.count, given.keyword_names);
  if (!result) raise_without_frames();
  return result;
}

PyObject* run(PyObject* self, const VectorArguments& given, bool refuses_gradients) {
  return guarded([&] {
    OpCall call(self, state_of(self), given);
    call.take_inputs();
    if (call.is_for_jax()) [[unlikely]]
      return call_through_jax(self, given);
    call.prepare(refuses_gradients);
    return call.run();
  });
}

PyObject* call_operator(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  return run(self, {args, static_cast<size_t>(PyVectorcall_NARGS(flagged_count)), keyword_names}, true);
}

PyObject* call_below_autograd(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names) {
  return run(self, {args, static_cast<size_t>(count), keyword_names}, false);
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names) {
  return guarded([&] {
    OpCall call(self, state_of(self), {args, static_cast<size_t>(count), keyword_names});
    call.take_inputs();
    if (call.is_for_jax()) fail("ArgumentError", "%R cannot be bound to JAX's arrays. Call it under jax.jit.", self);
    call.prepare(true);
    return call.bind();
  });
}

// Like bind(), but also accepts JAX arrays and tensors that need a gradient, since the call runs only in a sandbox.
PyObject* bind_for_sandbox(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keyword_names) {
  return guarded([&] {
    OpCall call(self, state_of(self), {args, static_cast<size_t>(count), keyword_names});
    call.take_inputs();
    call.prepare(false);
    return call.bind();
  });
}

PyObject* declare(PyObject* self, PyObject* args) {
  return guarded([&]() -> PyObject* {
    PyObject* names;
    Py_ssize_t input_count;
    if (!PyArg_ParseTuple(args, "On", &names, &input_count)) return nullptr;
    if (as_operator(self).state) fail("ArgumentError", "%R has been declared already.", self);
    as_operator(self).state = new Operator{items_of(names), static_cast<size_t>(input_count), {}};
    Py_RETURN_NONE;
  });
}

PyObject* green_sms(PyObject*, PyObject* device_index) {
  return guarded([&] {
    const auto device = static_cast<int>(as_integer(device_index));
    void* stream = current_stream(cuda::table, bit(Framework::torch), device);
    return PyLong_FromLong(cuda::table.multiprocessor_limit(device, stream));
  });
}

PyObject* overlap(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    if (count != 2) fail("ArgumentError", "overlap takes two arrays.");
    ScopedHold holds[2];
    Array a, b;
    const bool have_elements = try_read_elements(args[0], a, holds[0]) && try_read_elements(args[1], b, holds[1]);
    if (!have_elements || !may_overlap(a, b)) Py_RETURN_NONE;
    return PyUnicode_FromString(is_same_view(a, b) ? "whole" : "part");
  });
}

PyMethodDef functions[] = {
    {"green_sms", green_sms, METH_O, "Return the SM count of the CUDA green context of torch's stream, or 0 if none."},
    {"overlap", as_method(overlap), METH_FASTCALL, "Say how two arrays share memory: 'whole', 'part' or None."},
    {},
};

PyMethodDef methods[] = {
    {"bind", as_method(bind), METH_FASTCALL | METH_KEYWORDS,
     "bind($self, /, *args, **kwargs)\n--\n\n"
     "Check the arguments and allocate the outputs once, and return a Step. Calling step() then makes the call.\n\n"
     "Each run of the step overwrites the same output arrays, and returns them."},
    {"_call_below_autograd", as_method(call_below_autograd), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"_bind_for_sandbox", as_method(bind_for_sandbox), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"_declare", declare, METH_VARARGS, nullptr},
    {},
};

}  // namespace

void add_op(PyObject* module) {
  operator_type.tp_new = new_vectorcall_object<OperatorObject, call_operator>;
  enable_vectorcall<OperatorObject>(operator_type);
  operator_type.tp_methods = methods;
  operator_type.tp_dealloc = [](PyObject* self) {
    delete as_operator(self).state;
    Py_TYPE(self)->tp_free(self);
  };
  add_type(module, operator_type);
  add_functions(module, functions);
}

}  // namespace kilnjit
