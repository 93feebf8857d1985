#include "python/step.h"

#include <memory>

#include "core/call_kind.h"
#include "python/bound_arrays.h"
#include "python/markers.h"
#include "python/module_parts.h"
#include "python/stream.h"
#include "python/tensor_map.h"

namespace kilnjit {

PyObject* call_observer = nullptr;

namespace {

struct Step {
  PyObject header;
  vectorcallfunc vectorcall;
  Call* call;        // Null if there is nothing to call, because the arrays are empty.
  Staging* staging;  // Copies and zeroes arrays around the call. Null unless the step was bound from a `kj.op`.
  BoundArrays* arrays;
  PyObject* variant;  // The `kj.op` template instance that the step calls, or null. `kept` owns the reference.
  PyObject* kept;     // A list of the callable, and then everything that the packed arguments point into.
};

PyTypeObject step_type = make_type("kilnjit.Step", sizeof(Step), Py_TPFLAGS_HAVE_GC,
                                   "A call whose arguments bind() has checked and packed. Run it with step().");

Step& as_step(PyObject* self) { return *reinterpret_cast<Step*>(self); }

Call& refreshed_call(PyObject* self) {
  Call& call = call_of(self);
  as_step(self).arrays->refresh(&call);
  return call;
}

PyObject* run(Call& call) {
  return call.explaining_refusals([&] {
    call.arguments.renew_structs();
    return call.run();
  });
}

PyObject* run_or_observe(PyObject* self) {
  if (call_observer) [[unlikely]]
    return run_observed(self);
  return run(*as_step(self).call);
}

PyObject* call_step(PyObject* self, PyObject* const*, size_t flagged_count, PyObject* keyword_names) {
  return guarded([&] {
    const Step& step = as_step(self);
    if (PyVectorcall_NARGS(flagged_count) > 0 || keyword_count(keyword_names) > 0) {
      fail("ArgumentError", "%S\n  is bound, so it takes no arguments. To pass others, call bind() again.",
           step.call ? step.call->plan.signature.get() : self);
    }
    step.arrays->refresh(step.call);
    if (!step.staging) return run_or_observe(self);
    step.staging->before();
    return step.staging->after(step.call ? own(run_or_observe(self)) : Ref::borrow(Py_None));
  });
}

PyObject* run_unobserved(PyObject* self, PyObject*) {
  return guarded([&] { return run(refreshed_call(self)); });
}

// Python is about to copy the elements of the step's first argument. Raises if autograd or a tracer must record that.
PyObject* check_copy(PyObject* self, PyObject*) {
  return guarded([&] {
    Call& call = call_of(self);
    try {
      check_copy_of(array_behind(call.arguments.value(0)));
    } catch (Refusal& refusal) {
      refusal.index = 0;
      raise_refusal(call.plan.signature.get(), refusal, call.arguments.value(0));
    }
    Py_RETURN_NONE;
  });
}

PyObject* check_deferred(PyObject* self, PyObject* args) {
  return guarded([&]() -> PyObject* {
    Call& call = call_of(self);
    int index, itemsize;
    const char* dtype;
    PyObject* sizes;
    if (!PyArg_ParseTuple(args, "isiO", &index, &dtype, &itemsize, &sizes)) return nullptr;
    if (index < 0 || static_cast<size_t>(index) >= call.plan.argument_count) fail("Error", "no parameter %d.", index);
    std::vector<int64_t> shape;
    for (const Ref& size : items_of(sizes)) shape.push_back(as_integer(size.get()));
    Array array{};
    array.shape = shape.data();
    array.ndim = static_cast<int>(shape.size());
    array.dtype = dtype_named(dtype);
    array.itemsize = itemsize;
    try {
      call.arguments.check_deferred(index, array);
    } catch (Refusal& refusal) {
      refusal.index = index;
      raise_refusal(call.plan.signature.get(), refusal, deferred_marker);
    }
    Py_RETURN_NONE;
  });
}

PyObject* describe_arrays(PyObject* self, PyObject*) {
  return guarded([&] { return as_step(self).arrays->describe().release(); });
}

PyObject* describe_copies(PyObject* self, PyObject*) {
  return guarded([&] { return as_step(self).arrays->describe_copies(call_of(self)).release(); });
}

// Copies a `kj.op`'s strided arrays to their contiguous stand-ins, as a run would. Returns False if there is no call.
PyObject* fill_copies(PyObject* self, PyObject*) {
  return guarded([&] {
    as_step(self).arrays->refresh(as_step(self).call);
    if (as_step(self).staging) as_step(self).staging->fill_copies();
    return PyBool_FromLong(as_step(self).call != nullptr);
  });
}

PyObject* keep_kind(PyObject* self, PyObject*) {
  keep_alignment(self, CallKind::kAlignment);
  Py_RETURN_NONE;
}

Ref describe_arguments(Call& call) {
  Ref pairs = own(PyList_New(0));
  for (size_t index = 0; index < call.plan.slot_count; ++index) {
    PyObject* value = call.arguments.value(static_cast<int>(index));
    const void* packed = call.arguments.frame().packed(index);
    const Py_ssize_t size = call.plan.parameters[index].size;
    append(pairs.get(), own(Py_BuildValue("(Oy#)", value ? value : Py_None, packed, size)).get());
  }
  return pairs;
}

Ref describe_launch(const LaunchOptions& options) {
  Ref launch = own(PyDict_New());
  set_item(launch, "grid", tuple_of(options.grid.data(), 3));
  set_item(launch, "block", tuple_of(options.block.data(), 3));
  set_item(launch, "smem", own(PyLong_FromUnsignedLong(options.shared_bytes)));
  set_item(launch, "cluster", options.cluster ? tuple_of(options.cluster->data(), 3) : Ref::borrow(Py_None));
  set_item(launch, "cooperative", own(PyBool_FromLong(options.cooperative)));
  set_item(launch, "pdl", own(PyBool_FromLong(options.pdl)));
  return launch;
}

void* stream_of(Call& call, int device) {
  if (call.keywords.stream) return *call.keywords.stream;
  const Frame& frame = call.arguments.frame();
  void* given = frame.stream_argument().value_or(nullptr);
  if (device < 0 || !call.plan.table.has_framework_streams) return given;
  // A stream passed as a kernel's argument does not decide which stream the kernel runs on.
  if (given && !call.plan.is_kernel()) return given;
  return current_stream(call.plan.table, frame.frameworks(), device);
}

// Returns a _BoundCall (see _core.pyi). Also makes the call's stream wait until the arrays are ready.
PyObject* describe_step(PyObject* self, PyObject*) {
  const auto describe = [&](Call& call) {
    const bool is_kernel = call.plan.is_kernel();
    int device = call.arguments.frame().device();
    if (is_kernel) device = ContextScope(call.plan.table, device).device();
    void* stream = stream_of(call, device);
    call.arguments.order_arrays_before(stream);

    Ref description = own(PyDict_New());
    set_item(description, "callable", Ref::borrow(PyList_GET_ITEM(as_step(self).kept, 0)));
    set_item(description, "variant", Ref::borrow(as_step(self).variant ? as_step(self).variant : Py_None));
    set_item(description, "platform", Ref::borrow(call.plan.platform.get()));
    set_item(description, "signature", Ref::borrow(call.plan.signature.get()));
    set_item(description, "arguments", describe_arguments(call));
    set_item(description, "launch", is_kernel ? describe_launch(call.keywords.options) : Ref::borrow(Py_None));
    set_item(description, "device", own(PyLong_FromLong(device)));
    set_item(description, "stream", own(PyLong_FromVoidPtr(stream)));
    return description.release();
  };
  return guarded([&] {
    Call& call = refreshed_call(self);
    return call.explaining_refusals([&] { return describe(call); });
  });
}

PyObject* observe(PyObject*, PyObject* function) {
  Py_XSETREF(call_observer, function == Py_None ? nullptr : Py_NewRef(function));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"_run", run_unobserved, METH_NOARGS, nullptr},
    {"_fill_copies", fill_copies, METH_NOARGS, nullptr},
    {"_keep_kind", keep_kind, METH_NOARGS, nullptr},
    {"_check_copy", check_copy, METH_NOARGS, nullptr},
    {"_check_deferred", check_deferred, METH_VARARGS, nullptr},
    {"_arrays", describe_arrays, METH_NOARGS, nullptr},
    {"_copies", describe_copies, METH_NOARGS, nullptr},
    {"_describe", describe_step, METH_NOARGS, nullptr},
    {},
};
PyMethodDef functions[] = {
    {"observe", observe, METH_O, "Pass every later call, as a Step, to the given function to run. None stops this."},
    {},
};

}  // namespace

PyObject* make_step(PyObject* callable, PythonPlan& plan, PyObject* const* args, size_t count,
                    PyObject* keyword_names) {
  auto call = std::make_unique<Call>(plan);
  call->arguments.mark_as_bound();
  call->explaining_refusals([&] { call->prepare(args, count, keyword_names); });
  // The kernel is loaded now, so that the first run is as quick as the others.
  if (plan.is_kernel()) plan.kernel.in(ContextScope(plan.table, call->arguments.frame().device()));

  Ref kept = own(PyList_New(0));
  append(kept.get(), callable);
  for (size_t i = 0; i < count + keyword_count(keyword_names); ++i) {
    if (args[i]) append(kept.get(), args[i]);
  }
  auto arrays = call->explaining_refusals([&] { return std::make_unique<BoundArrays>(*call); });
  PyObject* self = checked(step_type.tp_alloc(&step_type, 0));
  Step& step = as_step(self);
  step.vectorcall = call_step;
  step.call = call.release();
  step.arrays = arrays.release();
  step.kept = kept.release();
  return self;
}

void add_staging(PyObject* step, Staging staging) {
  BoundArrays& arrays = *as_step(step).arrays;
  for (const Ref& argument : staging.watched) arrays.add_operand(array_behind(argument.get()));
  for (const Ref& array : staging.written) arrays.add_operand(array.get());
  // The call checks for gradients and reports its own writes to torch, so Staging can skip that work. But if Staging
  // zeroes or copies arrays, it keeps its gradient check, because the call checks only after those arrays have changed.
  if (staging.zeroed.empty() && staging.copies.empty()) staging.watched.clear();
  std::erase_if(staging.written, [&](const Ref& array) { return arrays.is_written(array.get()); });
  as_step(step).staging = new Staging(std::move(staging));
}

void set_variant(PyObject* step, PyObject* rules) {
  append(as_step(step).kept, rules);
  as_step(step).variant = rules;
}

void keep_alignment(PyObject* step, uintptr_t bytes) { as_step(step).arrays->keep_alignment(bytes); }

PyObject* make_idle_step(Staging staging) {
  Ref self = own(step_type.tp_alloc(&step_type, 0));
  as_step(self.get()).vectorcall = call_step;
  as_step(self.get()).arrays = new BoundArrays();
  add_staging(self.get(), std::move(staging));
  return self.release();
}

Call& call_of(PyObject* step) {
  if (!Py_IS_TYPE(step, &step_type) || !as_step(step).call) fail("ArgumentError", "%R makes no call.", step);
  return *as_step(step).call;
}

[[gnu::cold]] PyObject* run_observed(PyObject* step) {
  // Another thread may have removed the observer since the caller checked for one.
  const Ref observer = Ref::borrow(call_observer);
  const Untraced untraced;
  return observer ? PyObject_CallOneArg(observer.get(), step) : PyObject_CallNoArgs(step);
}

void add_step(PyObject* module) {
  enable_vectorcall<Step>(step_type);
  step_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    const Step& step = as_step(self);
    Py_VISIT(step.kept);
    if (step.arrays) {
      if (const int result = step.arrays->traverse(visit, arg)) return result;
    }
    if (step.staging) {
      if (const int result = step.staging->traverse(visit, arg)) return result;
    }
    return step.call ? step.call->arguments.traverse(visit, arg) : 0;
  };
  step_type.tp_dealloc = [](PyObject* self) {
    PyObject_GC_UnTrack(self);
    delete as_step(self).call;
    delete as_step(self).staging;
    delete as_step(self).arrays;
    Py_XDECREF(as_step(self).kept);
    PyObject_GC_Del(self);
  };
  step_type.tp_repr = [](PyObject* self) {
    if (!as_step(self).call) return PyUnicode_FromString("<kilnjit.Step for empty arrays>");
    return PyUnicode_FromFormat("<kilnjit.Step %S>", as_step(self).call->plan.signature.get());
  };
  step_type.tp_methods = methods;
  add_type(module, step_type);
  add_functions(module, functions);
}

}  // namespace kilnjit
