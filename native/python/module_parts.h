// Declares the parts of the kilnjit._core module, and helpers for defining Python types and functions.
#pragma once

#include "python/python.h"

namespace kilnjit {

// Each add_x is defined in x.cpp, and adds that file's types and functions to the module.
void add_autograd_gate(PyObject* module);
void add_by_kind(PyObject* module);
void add_callable(PyObject* module);
void add_forwarder(PyObject* module);
void add_indexed(PyObject* module);
void add_markers(PyObject* module);
void add_op(PyObject* module);
void add_step(PyObject* module);
void add_tensor_map(PyObject* module);

// A file x.cpp that defines no type exports only a table, x_functions.
extern PyMethodDef argument_kinds_functions[];
extern PyMethodDef callback_errors_functions[];
extern PyMethodDef checking_functions[];
extern PyMethodDef diversion_functions[];
extern PyMethodDef elements_functions[];
extern PyMethodDef inspection_functions[];
extern PyMethodDef interception_functions[];
extern PyMethodDef system_functions[];
extern PyMethodDef xla_functions[];

inline void add_type(PyObject* module, PyTypeObject& type) {
  if (PyModule_AddType(module, &type) < 0) throw PythonError{};
}

inline void add_functions(PyObject* module, PyMethodDef* functions) {
  if (PyModule_AddFunctions(module, functions) < 0) throw PythonError{};
}

// Casts a function to PyCFunction, the type that PyMethodDef uses for every calling convention.
template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

inline PyTypeObject make_type(const char* name, size_t size, unsigned long flags, const char* doc) {
  PyTypeObject type{};
  Py_SET_REFCNT(reinterpret_cast<PyObject*>(&type), 1);
  type.tp_name = name;
  type.tp_basicsize = static_cast<Py_ssize_t>(size);
  type.tp_flags = Py_TPFLAGS_DEFAULT | flags;
  type.tp_doc = doc;
  return type;
}

// Makes a type's instances callable through their `vectorcall` member.
template <class Object>
void enable_vectorcall(PyTypeObject& type) {
  type.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_call = PyVectorcall_Call;
  type.tp_vectorcall_offset = offsetof(Object, vectorcall);
}

// The tp_new for a callable native type that is subclassed in Python.
template <class Object, vectorcallfunc call>
PyObject* new_vectorcall_object(PyTypeObject* type, PyObject*, PyObject*) {
  // Before Python 3.12, a subclass written in Python does not inherit Py_TPFLAGS_HAVE_VECTORCALL.
  if (PY_VERSION_HEX < 0x030c0000 && type->tp_call == PyVectorcall_Call) type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  PyObject* self = type->tp_alloc(type, 0);
  if (self) reinterpret_cast<Object*>(self)->vectorcall = call;
  return self;
}

template <class Object, auto... members>
int clear_members(PyObject* self) {
  for (const auto member : {members...}) Py_CLEAR(reinterpret_cast<Object*>(self)->*member);
  return 0;
}

// Sets tp_traverse and tp_dealloc for a type whose instances own the references in `members`. tp_clear is left unset,
// since tp_clear makes the members null, and only some types can handle null members.
template <class Object, auto... members>
void own_members(PyTypeObject& type) {
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    for (const auto member : {members...}) Py_VISIT(reinterpret_cast<Object*>(self)->*member);
    return 0;
  };
  type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    clear_members<Object, members...>(self);
    Py_TYPE(self)->tp_free(self);
  };
}

}  // namespace kilnjit
