// Defines the native base class of a function decorated with cpp_jit. It forwards each call to the compiled function. A
// wrapper written in Python would make each call a third slower.
#include "python/module_parts.h"

namespace kilnjit {
namespace {

struct Forwarder {
  PyObject header;
  vectorcallfunc vectorcall;
  PyObject* target;
  Py_ssize_t count;
};

PyTypeObject forwarder_type =
    make_type("kilnjit._core.Forwarder", sizeof(Forwarder), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
              "Forwards a call with exactly _count positional arguments to _target, and any other call to _arrange.");

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const Forwarder& forwarder = *reinterpret_cast<Forwarder*>(self);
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

PyMemberDef members[] = {{"_target", T_OBJECT, offsetof(Forwarder, target), 0, nullptr},
                         {"_count", T_PYSSIZET, offsetof(Forwarder, count), 0, nullptr},
                         {}};

}  // namespace

void add_forwarder(PyObject* module) {
  forwarder_type.tp_new = new_vectorcall_object<Forwarder, call>;
  forwarder_type.tp_members = members;
  forwarder_type.tp_clear = clear_members<Forwarder, &Forwarder::target>;
  enable_vectorcall<Forwarder>(forwarder_type);
  own_members<Forwarder, &Forwarder::target>(forwarder_type);
  add_type(module, forwarder_type);
}

}  // namespace kilnjit
