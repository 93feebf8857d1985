// Sends the calls of another module's built-in function, such as a torch extension's, to an observer.
//
// The function object is changed in place, so references that a program took earlier are observed too. It keeps its
// name, hash and `__self__`. Once restored, it is exactly as it was, and its calls cost nothing more.
#include "python/module_parts.h"

namespace kilnjit {
namespace {

// A diverted function's `m_ml` points to this.
struct Diversion {
  PyMethodDef definition;
  Ref original;  // A copy of the function from before it was diverted.
  Ref observer;
};

// If a function has none of these flags, Python can call it only through its `vectorcall` member.
constexpr int kCallingConventions = METH_VARARGS | METH_KEYWORDS | METH_FASTCALL | METH_NOARGS | METH_O;

PyCFunctionObject& as_builtin(PyObject* function) { return *reinterpret_cast<PyCFunctionObject*>(function); }

Diversion* diversion_of(PyObject* function) { return reinterpret_cast<Diversion*>(as_builtin(function).m_ml); }

PyObject* call_observer(PyObject* function, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  return guarded([&] {
    // Another thread may restore the function during this call.
    const Ref original = Ref::borrow(diversion_of(function)->original.get());
    const Ref observer = Ref::borrow(diversion_of(function)->observer.get());
    const size_t count = PyVectorcall_NARGS(flagged_count);
    const Ref positional = list_of(args, count);
    const Ref keywords = own(PyDict_New());
    add_keywords(keywords, keyword_names, args + count);
    const Untraced untraced;
    return parking_at_exit([&] {
      return PyObject_CallFunctionObjArgs(observer.get(), original.get(), positional.get(), keywords.get(), nullptr);
    });
  });
}

void restore(PyObject* function) {
  if (as_builtin(function).vectorcall != call_observer) return;
  const Diversion* diversion = diversion_of(function);
  as_builtin(function).m_ml = as_builtin(diversion->original.get()).m_ml;
  as_builtin(function).vectorcall = as_builtin(diversion->original.get()).vectorcall;
  delete diversion;
}

PyObject* divert(PyObject*, PyObject* args) {
  PyObject *function, *observer;
  if (!PyArg_ParseTuple(args, "O!O", &PyCFunction_Type, &function, &observer)) return nullptr;
  return guarded([&] {
    restore(function);
    if (observer == Py_None) Py_RETURN_NONE;
    PyCFunctionObject& builtin = as_builtin(function);
    PyTypeObject* owner = PyCFunction_GET_CLASS(function);
    Ref original = own(PyCMethod_New(builtin.m_ml, builtin.m_self, builtin.m_module, owner));
    auto* diversion = new Diversion{*builtin.m_ml, std::move(original), Ref::borrow(observer)};
    diversion->definition.ml_flags &= ~kCallingConventions;
    builtin.m_ml = &diversion->definition;
    builtin.vectorcall = call_observer;
    Py_RETURN_NONE;
  });
}

}  // namespace

PyMethodDef diversion_functions[] = {
    {"divert", divert, METH_VARARGS,
     "Make a built-in function call observer(original, args, keywords) instead. An observer of None restores it."},
    {}};

}  // namespace kilnjit
