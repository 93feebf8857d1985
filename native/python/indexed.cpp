#include "python/indexed.h"

#include "python/module_parts.h"

namespace kilnjit {

PyTypeObject indexed_type =
    make_type("kilnjit._core.Indexed", sizeof(Indexed), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
              "self[key] calls self._lookup(key), and caches the result.");

namespace {

// 1, True and 1.0 are equal as dict keys, but are different C++ template arguments, so the types must match too.
bool same_types(PyObject* a, PyObject* b) {
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (!PyTuple_CheckExact(a)) return true;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
    if (Py_TYPE(PyTuple_GET_ITEM(a, i)) != Py_TYPE(PyTuple_GET_ITEM(b, i))) return false;
  }
  return true;
}

PyObject* subscript(PyObject* self, PyObject* key) {
  return guarded([&] {
    PyObject*& answers = reinterpret_cast<Indexed*>(self)->answers;
    if (!answers) answers = checked(PyDict_New());
    PyObject* known = PyDict_GetItemWithError(answers, key);
    if (known) {
      PyObject* known_key = PyTuple_GET_ITEM(known, 0);
      PyObject* known_answer = PyTuple_GET_ITEM(known, 1);
      if (same_types(known_key, key)) return Py_NewRef(known_answer);
    }
    // The error for an unhashable key is dropped, because _lookup gives a better message.
    const bool is_hashable = take_exception().get() == Py_None;
    static PyObject* lookup = intern("_lookup");
    const Untraced untraced;
    Ref answer = own(PyObject_CallMethodOneArg(self, lookup, key));
    if (is_hashable) {
      const Ref pair = own(PyTuple_Pack(2, key, answer.get()));
      if (PyDict_SetItem(answers, key, pair.get()) < 0) throw PythonError{};
    }
    return answer.release();
  });
}

}  // namespace

void add_indexed(PyObject* module) {
  static PyMappingMethods mapping{nullptr, subscript, nullptr};
  indexed_type.tp_as_mapping = &mapping;
  indexed_type.tp_new = PyType_GenericNew;
  indexed_type.tp_clear = clear_members<Indexed, &Indexed::answers>;
  own_members<Indexed, &Indexed::answers>(indexed_type);
  add_type(module, indexed_type);
}

}  // namespace kilnjit
