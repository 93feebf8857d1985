#include "callable.h"

#include <memory>

#include "driver.h"
#include "host_call.h"
#include "indexed.h"
#include "launch.h"
#include "markers.h"
#include "refusal.h"

namespace kilnjit {
namespace {

// One call's arguments, from the keywords to the packed frame.
struct Call {
  explicit Call(Plan& of) : plan(of), frame(of) {}

  void prepare(PyObject* const* args, size_t count, PyObject* keywords) {
    const bool kernel = plan.target == Target::kernel;
    frame.take_positional(args, count);
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[count + i];
      if (!kernel || !options.take_keyword(name, value)) frame.take_keyword(name, value);
    }
    frame.pack();
    if (!kernel) return;
    options.validate();
    if (frame.has(Frame::kHostMemory)) frame.map_host_memory();
    if (options.has_stream) frame.note_named_stream(options.stream);
  }

  PyObject* run() {
    if (plan.target != Target::kernel) return call_host(plan, frame);
    launch(plan, frame, options);
    Py_RETURN_NONE;
  }

  template <class Body>
  PyObject* explaining_refusals(Body&& body) {
    try {
      return body();
    } catch (const Refusal& refusal) {
      raise_refusal(plan.signature.get(), refusal, frame.value(refusal.index));
    }
  }

  Plan& plan;
  Launch options;
  Frame frame;
};

struct Callable {
  Indexed base;
  vectorcallfunc vectorcall;
  Plan* plan;
};

struct Step {
  PyObject_HEAD vectorcallfunc vectorcall;
  Call* call;
  PyObject* kept;  // A list: the callable, which owns the plan, and all that the frame points into.
};

PyTypeObject callable_type = make_type("kilnjit._core.Callable", sizeof(Callable),
                                       Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                                       "Checks and packs arguments by the plan that _prepare gives at the first call.");
PyTypeObject step_type = make_type("kilnjit.Step", sizeof(Step), Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
                                   "A call that is checked and packed. Call it with no arguments to run it.");

Callable& as_callable(PyObject* self) { return *reinterpret_cast<Callable*>(self); }
Step& as_step(PyObject* self) { return *reinterpret_cast<Step*>(self); }

size_t with_keywords(size_t count, PyObject* keywords) { return count + (keywords ? PyTuple_GET_SIZE(keywords) : 0); }

[[gnu::cold]] void make_plan(PyObject* self, PyObject* const* args, size_t count) {
  const Ref values = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(values.get(), i, Py_NewRef(unwrapped(args[i])));
  static PyObject* prepare = intern("_prepare");
  const Untraced untraced;
  const Ref description = own(waiting_at_exit([&] { return PyObject_CallMethodOneArg(self, prepare, values.get()); }));
  // Another thread may have got here first, and be using its plan.
  if (!as_callable(self).plan) as_callable(self).plan = new Plan(description.get());
}

Plan& plan_of(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  if (!as_callable(self).plan) make_plan(self, args, with_keywords(count, keywords));
  return *as_callable(self).plan;
}

// While calls are being captured, each is bound, and this is given the step to run.
PyObject* observer = nullptr;

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t positional, PyObject* keywords);

[[gnu::cold]] PyObject* observed(PyObject* step) {
  const Ref function = Ref::borrow(observer);
  const Untraced untraced;
  return function ? PyObject_CallOneArg(function.get(), step) : PyObject_CallNoArgs(step);
}

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  return guarded([&] {
    const size_t count = PyVectorcall_NARGS(flagged_count);
    Plan& plan = plan_of(self, args, count, keywords);
    if (observer) [[unlikely]]
      return observed(own(bind(self, args, static_cast<Py_ssize_t>(count), keywords)).get());
    Call call(plan);
    return call.explaining_refusals([&] {
      call.prepare(args, count, keywords);
      return call.run();
    });
  });
}

PyObject* step(PyObject* self, PyObject* const*, size_t flagged_count, PyObject* keywords) {
  return guarded([&] {
    Call& call = *as_step(self).call;
    if (with_keywords(PyVectorcall_NARGS(flagged_count), keywords))
      fail("ArgumentError", "%S\n  is bound, so it takes no arguments. Call bind() again to change them.",
           call.plan.signature.get());
    if (observer) [[unlikely]]
      return observed(self);
    return call.explaining_refusals([&] { return call.run(); });
  });
}

PyObject* run_unobserved(PyObject* self, PyObject*) {
  Call& call = *as_step(self).call;
  return guarded([&] { return call.explaining_refusals([&] { return call.run(); }); });
}

// The callable, its target, each argument with its packed bytes, the launch, the device and the CUDA stream.
PyObject* describe_step(PyObject* self, PyObject*) {
  return guarded([&] {
    auto& [plan, options, frame] = *as_step(self).call;
    const Ref arguments = own(PyList_New(0));
    for (size_t i = 0; i < plan.parameters.size(); ++i) {
      PyObject* value = frame.value(static_cast<int>(i));
      const Ref pair =
          own(Py_BuildValue("(Oy#)", value ? value : Py_None, frame.packed(i), Py_ssize_t{plan.parameters[i].size}));
      if (PyList_Append(arguments.get(), pair.get()) < 0) throw PythonError{};
    }
    Ref launch = Ref::borrow(Py_None);
    int device = frame.device;
    void* stream = options.has_stream ? options.stream : frame.stream_argument.value_or(nullptr);
    if (plan.target == Target::kernel) {
      const auto extent = [](const unsigned(&of)[3]) { return Py_BuildValue("(III)", of[0], of[1], of[2]); };
      launch = own(Py_BuildValue("(NNINNN)", extent(options.grid), extent(options.block), options.shared_bytes,
                                 options.has_cluster ? extent(options.cluster) : Py_NewRef(Py_None),
                                 PyBool_FromLong(options.cooperative), PyBool_FromLong(options.pdl)));
      device = ContextScope(device).device();
    }
    if (device >= 0 && plan.target != Target::npu_host && !options.has_stream &&
        (!stream || plan.target == Target::kernel))
      stream = current_stream(frame.frameworks, device);
    as_step(self).call->explaining_refusals([&] {
      as_step(self).call->frame.order_arrays_before(stream);
      return Py_None;
    });
    static constexpr const char* kTargets[] = {"host", "cuda_host", "npu_host", "kernel"};
    return Py_BuildValue("(OsOOiN)", PyList_GET_ITEM(as_step(self).kept, 0), kTargets[static_cast<int>(plan.target)],
                         arguments.get(), launch.get(), device, PyLong_FromVoidPtr(stream));
  });
}

PyObject* observe(PyObject*, PyObject* function) {
  Py_XSETREF(observer, function == Py_None ? nullptr : Py_NewRef(function));
  Py_RETURN_NONE;
}

PyObject* bind(PyObject* self, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  return guarded([&] {
    const auto count = static_cast<size_t>(positional);
    auto call = std::make_unique<Call>(plan_of(self, args, count, keywords));
    call->explaining_refusals([&] {
      call->prepare(args, count, keywords);
      return Py_None;
    });
    call->frame.mark_as_bound();
    if (call->plan.target == Target::kernel) preload(call->plan, call->frame);

    Ref kept = own(Py_BuildValue("[O]", self));
    for (size_t i = 0; i < with_keywords(count, keywords); ++i)
      if (PyList_Append(kept.get(), args[i]) < 0 || PyList_Append(kept.get(), keepsake(unwrapped(args[i])).get()) < 0)
        throw PythonError{};
    PyObject* bound = checked(step_type.tp_alloc(&step_type, 0));
    as_step(bound).vectorcall = step;
    as_step(bound).call = call.release();
    as_step(bound).kept = kept.release();
    return bound;
  });
}

PyObject* new_callable(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = new_vectorcall_object(type);
  if (self) as_callable(self).vectorcall = call;
  return self;
}

PyMethodDef callable_methods[] = {{"bind", method(bind), METH_FASTCALL | METH_KEYWORDS,
                                   "bind($self, /, *args, **kwargs)\n--\n\n"
                                   "Check and pack a call's arguments once, and return a step that makes the call.\n\n"
                                   "The step keeps the arrays alive, and their addresses are frozen."},
                                  {}};

PyMethodDef step_methods[] = {
    {"_run", run_unobserved, METH_NOARGS, nullptr}, {"_describe", describe_step, METH_NOARGS, nullptr}, {}};
PyMethodDef functions[] = {
    {"observe", observe, METH_O, "Hand every call to this function as a step; or, with None, stop."}, {}};

}  // namespace

void add_callables(PyObject* module) {
  callable_type.tp_base = &indexed_type;
  callable_type.tp_new = new_callable;
  callable_type.tp_call = PyVectorcall_Call;
  callable_type.tp_vectorcall_offset = offsetof(Callable, vectorcall);
  callable_type.tp_methods = callable_methods;
  callable_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    if (const Plan* plan = as_callable(self).plan) Py_VISIT(plan->load.get());
    return indexed_type.tp_traverse(self, visit, arg);
  };
  callable_type.tp_clear = indexed_type.tp_clear;
  callable_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_callable(self).plan;
    indexed_type.tp_dealloc(self);
  };
  add_type(module, callable_type);

  step_type.tp_call = PyVectorcall_Call;
  step_type.tp_vectorcall_offset = offsetof(Step, vectorcall);
  step_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(as_step(self).kept);
    return as_step(self).call ? as_step(self).call->frame.traverse(visit, arg) : 0;
  };
  step_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_step(self).call;
    Py_XDECREF(as_step(self).kept);
    PyObject_GC_Del(self);
  };
  step_type.tp_repr = [](PyObject* self) {
    return PyUnicode_FromFormat("<kilnjit.Step %S>", as_step(self).call->plan.signature.get());
  };
  step_type.tp_methods = step_methods;
  add_type(module, step_type);
  if (PyModule_AddFunctions(module, functions) < 0) throw PythonError{};
}

}  // namespace kilnjit
