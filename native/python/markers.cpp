#include "python/markers.h"

#include "python/module_parts.h"

namespace kilnjit {

PyTypeObject strided_type = make_type("kilnjit.strided", sizeof(Marker), Py_TPFLAGS_HAVE_GC,
                                      "strided(array, /)\n--\n\n"
                                      "Wrap an array so that a call accepts it even if it is not C-contiguous.");
PyTypeObject pointer_type = make_type("kilnjit.pointer", sizeof(Marker), Py_TPFLAGS_HAVE_GC,
                                      "pointer(array_or_address, /)\n--\n\n"
                                      "Pass a raw address. Only its alignment is checked.");
PyObject* current_stream_marker = nullptr;
PyObject* deferred_marker = nullptr;

namespace {

PyObject*& value_of(PyObject* self) { return reinterpret_cast<Marker*>(self)->value; }

PyObject* make_marker(PyObject* callable, PyObject* const* args, size_t count, PyObject* keywords) {
  auto* type = reinterpret_cast<PyTypeObject*>(callable);
  return guarded([&] {
    if (PyVectorcall_NARGS(count) != 1 || keyword_count(keywords) > 0) {
      fail("ArgumentError", "%s() takes one argument, by position", type->tp_name);
    }
    // kilnjit.pointer already skips every check that kilnjit.strided skips, so return a pointer marker unchanged.
    if (Py_IS_TYPE(args[0], &pointer_type)) return Py_NewRef(args[0]);
    PyObject* self = checked(type->tp_alloc(type, 0));
    value_of(self) = Py_NewRef(unwrapped(args[0]));
    return self;
  });
}

PyMemberDef members[] = {{"value", T_OBJECT, offsetof(Marker, value), READONLY, "What was wrapped."}, {}};

}  // namespace

void add_markers(PyObject* module) {
  for (PyTypeObject* type : {&strided_type, &pointer_type}) {
    type->tp_vectorcall = make_marker;
    type->tp_new = [](PyTypeObject* self, PyObject* args, PyObject* keywords) {
      return PyVectorcall_Call(reinterpret_cast<PyObject*>(self), args, keywords);
    };
    type->tp_members = members;
    own_members<Marker, &Marker::value>(*type);
    type->tp_repr = [](PyObject* self) {
      return PyUnicode_FromFormat("%s(%R)", Py_TYPE(self)->tp_name, value_of(self));
    };
    add_type(module, *type);
  }

  static PyTypeObject current_type = make_type("kilnjit.CurrentStream", sizeof(PyObject), 0,
                                               "At each call, becomes the current stream of the arrays' framework.");
  current_type.tp_repr = [](PyObject*) { return PyUnicode_FromString("kilnjit.CURRENT_STREAM"); };
  add_type(module, current_type);
  current_stream_marker = checked(current_type.tp_alloc(&current_type, 0));
  if (PyModule_AddObjectRef(module, "CURRENT_STREAM", current_stream_marker) < 0) throw PythonError{};

  deferred_marker = checked(PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type)));
  if (PyModule_AddObjectRef(module, "DEFERRED", deferred_marker) < 0) throw PythonError{};
}

}  // namespace kilnjit
