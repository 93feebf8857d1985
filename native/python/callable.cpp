#include "python/callable.h"

#include <memory>

#include "python/call.h"
#include "python/chooser.h"
#include "python/indexed.h"
#include "python/module_parts.h"
#include "python/step.h"
#include "python/tensor_map.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

struct Callable {
  Indexed base;
  vectorcallfunc vectorcall;
  PythonPlan* plan;  // Null until the first call.
  Chooser* chooser;  // Null unless the name stands for a template or for several overloads.
};

PyTypeObject callable_type =
    make_type("kilnjit._core.Callable", sizeof(Callable), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
              "Checks and packs arguments by the plan that _prepare gives at the first call.");

Callable& as_callable(PyObject* self) { return *reinterpret_cast<Callable*>(self); }

// `description` is a Plan, or a chooser for a name that stands for several functions.
[[gnu::cold]] void adopt(PyObject* self, PyObject* description) {
  Callable& callable = as_callable(self);
  if (PyCallable_Check(description)) {
    if (!callable.chooser) callable.chooser = new Chooser(description);
    return;
  }
  auto plan = std::make_unique<PythonPlan>(description);
  // Another thread, or a step, may still be using the earlier plan.
  plan->replaced.reset(callable.plan);
  callable.plan = plan.release();
}

// `self._prepare(values)` builds and loads the code. The values tell it which device to build for.
[[gnu::cold]] void prepare(PyObject* self, PyObject* const* args, size_t count) {
  const Ref values = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(values.get(), i, Py_NewRef(args[i] ? array_behind(args[i]) : Py_None));
  }
  static PyObject* method = intern("_prepare");
  const Untraced untraced;
  const Ref description = run_python([&] { return PyObject_CallMethodOneArg(self, method, values.get()); });
  // Another thread may have got here first.
  if (!as_callable(self).plan) adopt(self, description.get());
}

// Resolves overloads, and calls `body` with the chosen callable and its plan. Retries if `body` throws Refined.
template <class Body>
PyObject* with_plan(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names, Body&& body) {
  return guarded([&] {
    for (;;) {
      Callable& callable = as_callable(self);
      if (callable.chooser) [[unlikely]] {
        self = callable.chooser->choose(args, count, keyword_names);
      } else if (!callable.plan) [[unlikely]] {
        prepare(self, args, count + keyword_count(keyword_names));
      } else {
        try {
          return body(self, *callable.plan);
        } catch (const Refined& refined) {
          adopt(self, refined.description.get());
        }
      }
    }
  });
}

PyObject* vectorcall(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keyword_names) {
  return call_callable(self, args, PyVectorcall_NARGS(flagged_count), keyword_names, nullptr);
}

PyMethodDef methods[] = {
    {"bind", as_method(bind_callable), METH_FASTCALL | METH_KEYWORDS,
     "bind($self, /, *args, **kwargs)\n--\n\n"
     "Check and pack a call's arguments once, and return a step that makes the call.\n\n"
     "The step keeps the arrays alive. If one gets other memory, the step uses that or refuses to run."},
    {},
};

}  // namespace

PyObject* call_callable(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names,
                        const Array* const* arrays) {
  return with_plan(self, args, count, keyword_names, [&](PyObject* callable, PythonPlan& plan) {
    if (call_observer) [[unlikely]] {
      const Ref step = own(make_step(callable, plan, args, count, keyword_names));
      return run_observed(step.get());
    }
    Call call(plan);
    call.arguments.use_arrays(arrays);
    return call.explaining_refusals([&] {
      call.prepare(args, count, keyword_names);
      return call.run();
    });
  });
}

PyObject* bind_callable(PyObject* self, PyObject* const* args, Py_ssize_t positional, PyObject* keyword_names) {
  const auto count = static_cast<size_t>(positional);
  return with_plan(self, args, count, keyword_names, [&](PyObject* callable, PythonPlan& plan) {
    return make_step(callable, plan, args, count, keyword_names);
  });
}

void add_callable(PyObject* module) {
  callable_type.tp_base = &indexed_type;
  callable_type.tp_new = new_vectorcall_object<Callable, vectorcall>;
  enable_vectorcall<Callable>(callable_type);
  callable_type.tp_methods = methods;
  callable_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    if (const PythonPlan* plan = as_callable(self).plan) {
      if (const int result = plan->traverse(visit, arg)) return result;
    }
    if (const Chooser* chooser = as_callable(self).chooser) {
      if (const int result = chooser->traverse(visit, arg)) return result;
    }
    return indexed_type.tp_traverse(self, visit, arg);
  };
  callable_type.tp_clear = indexed_type.tp_clear;
  callable_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_callable(self).plan;
    delete as_callable(self).chooser;
    indexed_type.tp_dealloc(self);
  };
  add_type(module, callable_type);
}

}  // namespace kilnjit
