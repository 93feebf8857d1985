// Defines the "gate", the callable that a kilnjit operator registers as its kernel for torch's autograd dispatch keys.
//
// Most calls have plain tensors and need no gradient. The gate passes those straight to the operator, which skips
// torch's Python code and a second trip through the dispatcher.
#include <algorithm>
#include <optional>

#include "python/module_parts.h"
#include "python/torch_tensors.h"

namespace kilnjit {
namespace {

// A call goes to `direct` if it needs no gradient and has no dispatch key outside `plain_keys`, else to `general`.
struct Gate {
  PyObject header;
  vectorcallfunc vectorcall;
  PyObject* direct;
  PyObject* general;
  unsigned long long plain_keys;
  PyObject* kernels;  // torch's set that names every operator kernel registered from Python.
  PyObject* rivals;   // A tuple of kernel names that `direct` would bypass. If any is in `kernels`, use `general`.
};

PyTypeObject gate_type =
    make_type("kilnjit._core.AutogradGate", sizeof(Gate), Py_TPFLAGS_HAVE_GC, "A kernel for torch's autograd keys.");

Gate& as_gate(PyObject* self) { return *reinterpret_cast<Gate*>(self); }

bool has_only(PyObject* key_set, unsigned long long allowed) {
  static PyObject* const raw_repr = intern("raw_repr");
  const unsigned long long bits = PyLong_AsUnsignedLongLong(own(PyObject_CallMethodNoArgs(key_set, raw_repr)).get());
  if (PyErr_Occurred()) throw PythonError{};
  return (bits & ~allowed) == 0;
}

bool has_rival(const Gate& gate) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(gate.rivals); ++index) {
    const int is_registered = PySet_Contains(gate.kernels, PyTuple_GET_ITEM(gate.rivals, index));
    if (is_registered < 0) throw PythonError{};
    if (is_registered) return true;
  }
  return false;
}

// args[0] is the call's DispatchKeySet.
PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  return guarded([&] {
    const Gate& gate = as_gate(self);
    const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    const bool may_be_direct =
        gate.plain_keys != 0 && count > 0 && keyword_count(keyword_names) == 0 && !has_rival(gate);
    if (may_be_direct && has_only(args[0], gate.plain_keys) && std::none_of(args + 1, args + count, needs_gradient)) {
      std::optional<Untraced> untraced;
      if (!PyCFunction_Check(gate.direct)) untraced.emplace();
      return PyObject_Vectorcall(gate.direct, args + 1, count - 1, nullptr);
    }
    return PyObject_Vectorcall(gate.general, args, flagged_count, keyword_names);
  });
}

PyObject* new_gate(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* direct;
  PyObject* general;
  PyObject* kernels;
  PyObject* rivals;
  if (!PyArg_ParseTuple(args, "OOO!O!", &direct, &general, &PySet_Type, &kernels, &PyTuple_Type, &rivals)) {
    return nullptr;
  }
  PyObject* self = type->tp_alloc(type, 0);
  if (!self) return nullptr;
  as_gate(self).vectorcall = call;
  as_gate(self).direct = Py_NewRef(direct);
  as_gate(self).general = Py_NewRef(general);
  as_gate(self).kernels = Py_NewRef(kernels);
  as_gate(self).rivals = Py_NewRef(rivals);
  return self;
}

PyMemberDef members[] = {{"plain_keys", T_ULONGLONG, offsetof(Gate, plain_keys), 0, nullptr}, {}};

}  // namespace

void add_autograd_gate(PyObject* module) {
  gate_type.tp_new = new_gate;
  gate_type.tp_members = members;
  enable_vectorcall<Gate>(gate_type);
  own_members<Gate, &Gate::direct, &Gate::general, &Gate::kernels, &Gate::rivals>(gate_type);
  add_type(module, gate_type);
}

}  // namespace kilnjit
