#include "python/callable.h"

#include <memory>

#include "python/call.h"
#include "python/indexed.h"
#include "python/markers.h"
#include "python/step.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

struct Callable {
  Indexed base;
  vectorcallfunc vectorcall;
  PythonPlan* plan;  // It is null until the first call.
};

PyTypeObject callable_type = make_type("kilnjit._core.Callable", sizeof(Callable),
                                       Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                                       "Checks and packs arguments by the plan that _prepare gives at the first call.");

Callable& as_callable(PyObject* self) { return *reinterpret_cast<Callable*>(self); }

// `self._prepare(values)` builds and loads the code. The values tell it which device to build for.
[[gnu::cold]] void make_plan(PyObject* self, PyObject* const* args, size_t count) {
  const Ref values = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(values.get(), i, Py_NewRef(unwrapped(args[i])));
  static PyObject* prepare = intern("_prepare");
  const Untraced untraced;
  const Ref description(parking_at_exit([&] { return PyObject_CallMethodOneArg(self, prepare, values.get()); }));
  if (!description) raise_without_frames();
  auto plan = std::make_unique<PythonPlan>(description.get());
  // Another thread may have got here first, and may already be using its own plan.
  if (!as_callable(self).plan) as_callable(self).plan = plan.release();
}

PythonPlan& plan_of(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names) {
  if (!as_callable(self).plan) make_plan(self, args, count + keyword_count(keyword_names));
  return *as_callable(self).plan;
}

[[gnu::cold]] void replace_plan(PyObject* self, PyObject* description) {
  auto plan = std::make_unique<PythonPlan>(description);
  plan->replaced.reset(as_callable(self).plan);
  as_callable(self).plan = plan.release();
}

// Calls `body` with the callable's plan, and again whenever an argument leads to a more detailed plan.
template <class Body>
PyObject* with_plan(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names, Body&& body) {
  return guarded([&] {
    for (;;) {
      try {
        return body(plan_of(self, args, count, keyword_names));
      } catch (const Refined& refined) {
        replace_plan(self, refined.description.get());
      }
    }
  });
}

PyObject* call_callable(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  const size_t count = PyVectorcall_NARGS(flagged_count);
  return with_plan(self, args, count, keyword_names, [&](PythonPlan& plan) {
    if (call_observer) [[unlikely]] {
      const Ref step = own(make_step(self, plan, args, count, keyword_names));
      return run_observed(step.get());
    }
    Call call(plan);
    return call.explaining_refusals([&] {
      call.prepare(args, count, keyword_names);
      return call.run();
    });
  });
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t positional, PyObject* keyword_names) {
  const auto count = static_cast<size_t>(positional);
  return with_plan(self, args, count, keyword_names,
                   [&](PythonPlan& plan) { return make_step(self, plan, args, count, keyword_names); });
}

PyObject* new_callable(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = new_vectorcall_object(type);
  if (self) as_callable(self).vectorcall = call_callable;
  return self;
}

PyMethodDef methods[] = {
    {"bind", as_method(bind), METH_FASTCALL | METH_KEYWORDS,
     "bind($self, /, *args, **kwargs)\n--\n\n"
     "Check and pack a call's arguments once, and return a step that makes the call.\n\n"
     "The step keeps the arrays alive, and their addresses are frozen."},
    {},
};

}  // namespace

void add_callable(PyObject* module) {
  callable_type.tp_base = &indexed_type;
  callable_type.tp_new = new_callable;
  callable_type.tp_call = PyVectorcall_Call;
  callable_type.tp_vectorcall_offset = offsetof(Callable, vectorcall);
  callable_type.tp_methods = methods;
  callable_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    const PythonPlan* plan = as_callable(self).plan;
    if (plan) {
      if (const int result = plan->traverse(visit, arg)) return result;
    }
    return indexed_type.tp_traverse(self, visit, arg);
  };
  callable_type.tp_clear = indexed_type.tp_clear;
  callable_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_callable(self).plan;
    indexed_type.tp_dealloc(self);
  };
  add_type(module, callable_type);
}

}  // namespace kilnjit
