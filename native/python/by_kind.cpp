// The base class of kilnjit.Tuned. A call's *kind* is a hash that calls with similar arguments share. Each call goes to
// the function that was chosen for its kind.
#include <algorithm>

#include "python/argument_kinds.h"
#include "python/module_parts.h"

namespace kilnjit {
namespace {

constexpr size_t kMaxQuickArguments = 64;

struct ByKind {
  PyObject header;
  vectorcallfunc vectorcall;
  // Maps a kind to (function, keyword names, keyword values). Python fills this dict.
  PyObject* targets;
  uint64_t exact_positions;  // A bit mask of the enum arguments. Each value of such an argument is a separate kind.
};

PyTypeObject by_kind_type =
    make_type("kilnjit._core.ByKind", sizeof(ByKind), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
              "Calls the function chosen for similar arguments. If there is none yet, `_find_target` chooses one.");

ByKind& state_of(PyObject* self) { return *reinterpret_cast<ByKind*>(self); }

Ref kind_of_call(const ByKind& state, PyObject* const* args, size_t count, PyObject* keyword_names) {
  CallKind kind(true);
  ArgumentKinds arguments(kind);
  for (size_t index = 0; index < count; ++index) {
    arguments.add(args[index], index >= 64 || (state.exact_positions >> index & 1));
  }
  for (size_t index = 0; index < keyword_count(keyword_names); ++index) {
    arguments.add(PyTuple_GET_ITEM(keyword_names, index), false);
    arguments.add(args[count + index], true);
  }
  return own(PyLong_FromLongLong(kind.value()));
}

[[gnu::cold]] Ref find_target(PyObject* self, PyObject* kind, PyObject* const* args, size_t count, PyObject* names) {
  const Untraced untraced;
  const Ref positional = list_of(args, count);
  const Ref keywords = own(PyDict_New());
  add_keywords(keywords, names, args + count);
  return run_python(
      [&] { return PyObject_CallMethod(self, "_find_target", "OOO", kind, positional.get(), keywords.get()); });
}

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  return guarded([&] {
    const ByKind& state = state_of(self);
    if (!state.targets) fail("ArgumentError", "%s has no function to call.", Py_TYPE(self)->tp_name);
    const size_t count = PyVectorcall_NARGS(flagged_count);
    const Ref kind = kind_of_call(state, args, count, keyword_names);
    Ref target = Ref::borrow(PyDict_GetItem(state.targets, kind.get()));
    if (!target) target = find_target(self, kind.get(), args, count, keyword_names);

    PyObject* function = PyTuple_GET_ITEM(target.get(), 0);
    PyObject* own_names = PyTuple_GET_ITEM(target.get(), 1);
    PyObject* const* own_values = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(target.get(), 2));
    const size_t own_count = keyword_count(own_names);
    if (!keyword_names && count + own_count <= kMaxQuickArguments) [[likely]] {
      PyObject* all[kMaxQuickArguments];
      std::copy_n(args, count, all);
      std::copy_n(own_values, own_count, all + count);
      return PyObject_Vectorcall(function, all, count, own_count ? own_names : nullptr);
    }
    const Ref keywords = own(PyDict_New());
    add_keywords(keywords, own_names, own_values);
    add_keywords(keywords, keyword_names, args + count);
    return PyObject_VectorcallDict(function, args, count, keywords.get());
  });
}

PyObject* set_targets(PyObject* self, PyObject* args) {
  return guarded([&]() -> PyObject* {
    PyObject* targets;
    unsigned long long exact_positions;
    if (!PyArg_ParseTuple(args, "O!K", &PyDict_Type, &targets, &exact_positions)) return nullptr;
    Py_XSETREF(state_of(self).targets, Py_NewRef(targets));
    state_of(self).exact_positions = exact_positions;
    Py_RETURN_NONE;
  });
}

PyMethodDef methods[] = {{"_set_targets", set_targets, METH_VARARGS, nullptr}, {}};

}  // namespace

void add_by_kind(PyObject* module) {
  by_kind_type.tp_new = new_vectorcall_object<ByKind, call>;
  by_kind_type.tp_methods = methods;
  by_kind_type.tp_clear = clear_members<ByKind, &ByKind::targets>;
  enable_vectorcall<ByKind>(by_kind_type);
  own_members<ByKind, &ByKind::targets>(by_kind_type);
  add_type(module, by_kind_type);
}

}  // namespace kilnjit
