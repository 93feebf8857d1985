#include "python/forwarder.h"

#include <structmember.h>

#include "python/untraced.h"

namespace kilnjit {
namespace {

struct Forwarder {
  PyObject header;
  vectorcallfunc vectorcall;
  PyObject* target;
  Py_ssize_t count;
};

PyTypeObject forwarder_type = make_type(
    "kilnjit._core.Forwarder", sizeof(Forwarder), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    "Passes _count positional arguments to _target. Any other call goes to _arrange.");

Forwarder& as_forwarder(PyObject* self) { return *reinterpret_cast<Forwarder*>(self); }

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const Forwarder& forwarder = as_forwarder(self);
  if (forwarder.target && !keywords && PyVectorcall_NARGS(flagged_count) == forwarder.count) {
    const Ref target = Ref::borrow(forwarder.target);
    return PyObject_Vectorcall(target.get(), args, flagged_count, nullptr);
  }
  return guarded([&] {
    static PyObject* method_name = intern("_arrange");
    const Untraced untraced;
    const Ref method = own(PyObject_GetAttr(self, method_name));
    return PyObject_Vectorcall(method.get(), args, flagged_count, keywords);
  });
}

int clear(PyObject* self) {
  Py_CLEAR(as_forwarder(self).target);
  return 0;
}

PyMemberDef members[] = {{"_target", T_OBJECT, offsetof(Forwarder, target), 0, nullptr},
                         {"_count", T_PYSSIZET, offsetof(Forwarder, count), 0, nullptr},
                         {}};

}  // namespace

void add_forwarder(PyObject* module) {
  forwarder_type.tp_new = [](PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* self = new_vectorcall_object(type);
    if (self) as_forwarder(self).vectorcall = call;
    return self;
  };
  forwarder_type.tp_call = PyVectorcall_Call;
  forwarder_type.tp_vectorcall_offset = offsetof(Forwarder, vectorcall);
  forwarder_type.tp_members = members;
  forwarder_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(as_forwarder(self).target);
    return 0;
  };
  forwarder_type.tp_clear = clear;
  forwarder_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    clear(self);
    Py_TYPE(self)->tp_free(self);
  };
  add_type(module, forwarder_type);
}

}  // namespace kilnjit
