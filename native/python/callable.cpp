#include "python/callable.h"

#include <memory>

#include "python/call.h"
#include "python/indexed.h"
#include "python/markers.h"
#include "python/module_parts.h"
#include "python/step.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

struct Callable {
  Indexed base;
  vectorcallfunc vectorcall;
  PythonPlan* plan;  // How to check and pack the arguments. Null until the first call.
  // For a template or an overloaded name, the Python function that picks the instance or overload to call: a
  // functools.partial of `choose` in kilnjit/_api/deduction.py. Otherwise null.
  PyObject* chooser;
  PyObject* choices;  // A dict that caches the chooser's result for each pattern of argument types.
};

PyTypeObject callable_type =
    make_type("kilnjit._core.Callable", sizeof(Callable), Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
              "Checks and packs arguments, following the plan that _prepare returns at the first call.");

Callable& as_callable(PyObject* self) { return *reinterpret_cast<Callable*>(self); }

// Installs `description`, which is either a Plan or, for a template or an overloaded name, a chooser.
[[gnu::cold]] void adopt(PyObject* self, PyObject* description) {
  Callable& callable = as_callable(self);
  if (PyCallable_Check(description)) {
    if (!callable.choices) callable.choices = checked(PyDict_New());
    if (!callable.chooser) callable.chooser = Py_NewRef(description);
    return;
  }
  auto plan = std::make_unique<PythonPlan>(description);
  // Keep the earlier plan alive: another thread, or a kilnjit.Step, may still be using it.
  plan->replaced.reset(callable.plan);
  callable.plan = plan.release();
}

// Builds and loads the code by calling `self._prepare(values)`, which infers the target device from the arguments.
[[gnu::cold]] void prepare(PyObject* self, PyObject* const* args, size_t count) {
  const Ref values = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(values.get(), i, Py_NewRef(args[i] ? array_behind(args[i]) : Py_None));
  }
  static PyObject* method = intern("_prepare");
  const Untraced untraced;
  const Ref description = run_python([&] { return PyObject_CallMethodOneArg(self, method, values.get()); });
  // Another thread may have installed a plan meanwhile.
  if (!as_callable(self).plan) adopt(self, description.get());
}

// class_of() returns an array's Dtype, or one of these two codes for any other argument.
constexpr char kNumber = -1;
constexpr char kOther = -2;

char class_of(PyObject* value, int& device) {
  if (!value || value == Py_None || Py_IS_TYPE(value, &pointer_type)) return kOther;
  if (PyUnicode_Check(value) || is_container(value)) return kOther;
  if (PyLong_CheckExact(value) || PyFloat_CheckExact(value)) return kNumber;
  value = unwrapped(value);
  ScopedHold hold;
  Array array;
  if (!try_read_array(value, exporter_of(value), array, hold)) return kOther;
  if (device < 0) device = array.device;
  return static_cast<char>(array.dtype);
}

[[gnu::cold]] Ref names_of(const char* classes, size_t count) {
  Ref names = own(PyList_New(0));
  for (size_t i = 0; i < count; ++i) {
    const char* name = classes[i] == kNumber ? "number" : "";
    if (classes[i] != kNumber && classes[i] != kOther) name = name_of(static_cast<Dtype>(classes[i]));
    append(names.get(), own(PyUnicode_FromString(name)).get());
  }
  return names;
}

// Picks the overload or template instance that matches a call's dtypes. The result lives as long as `callable`.
PyObject* choose(const Callable& callable, PyObject* const* args, size_t count, PyObject* keyword_names) {
  const size_t total = count + keyword_count(keyword_names);
  const Ref pattern = own(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(total)));
  char* classes = PyBytes_AS_STRING(pattern.get());
  int device = -1;
  for (size_t i = 0; i < total; ++i) classes[i] = class_of(args[i], device);
  const Ref key = total > count ? own(PyTuple_Pack(2, pattern.get(), keyword_names)) : Ref::borrow(pattern.get());
  if (PyObject* known = PyDict_GetItem(callable.choices, key.get())) return known;

  const Untraced untraced;
  const Ref names = names_of(classes, total);
  const Ref keywords = keyword_names ? Ref::borrow(keyword_names) : own(PyTuple_New(0));
  const Ref chosen =
      run_python([&] { return PyObject_CallFunction(callable.chooser, "OOi", names.get(), keywords.get(), device); });
  return checked(PyDict_SetDefault(callable.choices, key.get(), chosen.get()));
}

// Resolves overloads, and calls `body` with the chosen callable and its plan. If `body` throws Refined, which carries
// a replacement for the plan, installs the replacement and retries.
template <class Body>
PyObject* with_plan(PyObject* self, PyObject* const* args, size_t count, PyObject* keyword_names, Body&& body) {
  return guarded([&] {
    for (;;) {
      Callable& callable = as_callable(self);
      if (callable.chooser) [[unlikely]] {
        self = choose(callable, args, count, keyword_names);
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
     "Check and pack a call's arguments once, and return a Step. Calling step() then makes the call.\n\n"
     "The step keeps the arrays alive. If an array's address changes, the step uses the new one or raises an error."},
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
    Py_VISIT(as_callable(self).chooser);
    Py_VISIT(as_callable(self).choices);
    return indexed_type.tp_traverse(self, visit, arg);
  };
  callable_type.tp_clear = indexed_type.tp_clear;
  callable_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_callable(self).plan;
    clear_members<Callable, &Callable::choices, &Callable::chooser>(self);
    indexed_type.tp_dealloc(self);
  };
  add_type(module, callable_type);
}

}  // namespace kilnjit
