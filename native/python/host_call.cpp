#include "python/host_call.h"

#include <cstdlib>
#include <cstring>
#include <optional>

#include "core/host_function.h"
#include "core/numbers.h"
#include "python/callback_errors.h"
#include "python/numbers.h"
#include "python/stream.h"

namespace kilnjit {
namespace {

PyObject* unpack_status(const PythonPlan& plan, const char* bytes) {
  Ref status = own(unpack_number(plan.result, bytes));
  const bool has_failed = is_true(status.get());
  if (has_failed) raise(own(PyObject_CallOneArg(plan.status_error.get(), status.get())));
  return status.release();
}

PyObject* unpack_result(const PythonPlan& plan, const char* bytes) {
  switch (plan.result.kind) {
    case Kind::none: Py_RETURN_NONE;
    case Kind::integer:
    case Kind::real:
    case Kind::complex: return unpack_number(plan.result, bytes);
    case Kind::status: return unpack_status(plan, bytes);
    case Kind::pointer:
    case Kind::stream: {
      void* address = fetch<void*>(bytes);
      if (!address) Py_RETURN_NONE;
      return PyLong_FromVoidPtr(address);
    }
    case Kind::text: {
      const char* text = fetch<const char*>(bytes);
      if (!text) Py_RETURN_NONE;
      return PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "surrogateescape");
    }
    case Kind::encoded: return take_bytes(fetch<EncodedValue>(bytes)).release();
    default: return PyBytes_FromStringAndSize(bytes, plan.result.size);
  }
}

PyObject* run(const PythonPlan& plan, Arguments& arguments, void* stream) {
  const Scratch bytes(plan.result.size);
  arguments.frame().with_arguments(stream, [&](void** packed) { run_thunk(plan, plan.thunk, packed, bytes.data()); });
  Ref result = own(unpack_result(plan, bytes.data()));
  arguments.write_structs_back();
  if (!plan.wrap_result || result.get() == Py_None) return result.release();
  std::optional<Untraced> untraced;
  if (!PyType_Check(plan.wrap_result.get())) untraced.emplace();  // Calling a subclass of int or bytes runs no Python.
  return PyObject_CallOneArg(plan.wrap_result.get(), result.get());
}

// The equivalent of Python's `with scope as entered: return body(entered)`.
template <class Body>
PyObject* within(const Ref& scope, Body&& body) {
  const Ref entered = own(PyObject_CallMethod(scope.get(), "__enter__", nullptr));
  Ref result(guarded([&] { return body(entered.get()); }));
  const Ref error = take_exception();
  own(PyObject_CallMethod(scope.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (!result) raise(error);
  return result.release();
}

// Makes the frame's device current through Platform.enter_device, and calls `body` with the device's current stream.
template <class Body>
PyObject* on_device(const PythonPlan& plan, const Frame& frame, Body&& body) {
  const Untraced untraced;
  return within(own(PyObject_CallFunction(plan.enter_device.get(), "i", frame.device())), body);
}

// Each binary built from one source has its own copy of the source's __device__ variables. This runs a function and
// keeps those copies in sync. See Mirror in kilnjit/_variables/library_state.py.
[[gnu::noinline]] PyObject* run_mirrored(const PythonPlan& plan, Arguments& arguments, void* stream) {
  static PyObject* const is_needed = intern("is_needed");
  const bool is_captured = stream ? plan.table.is_recording(stream) : is_framework_capturing();
  if (!is_captured && !is_true(own(PyObject_GetAttr(plan.mirror.get(), is_needed)).get())) {
    return run(plan, arguments, stream);
  }
  const Untraced untraced;
  const Ref scope = own(PyObject_CallMethod(plan.mirror.get(), "around", "O", is_captured ? Py_True : Py_False));
  return within(scope, [&](PyObject*) { return run(plan, arguments, stream); });
}

// A CPU-only function reads managed memory directly, so first wait for any device work that writes the memory.
void wait_for_managed_memory(const DeviceTable& table, Arguments& arguments) {
  const Frame& frame = arguments.frame();
  const ContextScope context(table, frame.device());
  void* stream = current_stream(table, frame.frameworks(), frame.device());
  arguments.order_arrays_before(stream);
  wait_for_stream(table, stream);
}

// Keeps the arrays alive for any work that the function queued. With no stream parameter, assumes the default stream.
void retain_arrays(Arguments& arguments, void* stream, bool takes_stream) {
  Frame& frame = arguments.frame();
  if (frame.stream_argument()) arguments.note_named_stream(stream);
  if (frame.any_needs(Frame::kHostMemory)) frame.find_pinned_memory();
  // Retaining would record an event in the default stream, which would abort a graph capture in progress.
  if (!takes_stream && frame.any_needs(Frame::kKeepingAlive) && is_framework_capturing()) return;
  arguments.retain_arrays(stream);
}

[[gnu::noinline]] PyObject* run_with_device(const PythonPlan& plan, Arguments& arguments) {
  const Frame& frame = arguments.frame();
  if (plan.enter_device) {
    return on_device(plan, frame, [&](PyObject* stream) { return run(plan, arguments, as_address(stream)); });
  }

  // A host function launches its kernels in the current context, so switch to the context of the arrays' device.
  std::optional<ContextScope> context;
  if (!plan.is_plain() && frame.device() >= 0) context.emplace(plan.table, frame.device());
  const bool uses_current_stream = frame.any_needs(Frame::kCurrentStream);
  void* stream = frame.stream_argument().value_or(nullptr);
  if (uses_current_stream) stream = current_stream(plan.table, frame.frameworks(), frame.device());
  if (plan.is_plain() && frame.any_needs(Frame::kManagedMemory)) wait_for_managed_memory(plan.table, arguments);
  arguments.order_arrays_before(stream);

  Ref result = own(plan.mirror ? run_mirrored(plan, arguments, stream) : run(plan, arguments, stream));

  // With only host arrays, skip the GPU driver, unless the function took a stream and so may have queued a memcpy.
  const bool takes_stream = uses_current_stream || frame.stream_argument();
  const bool may_have_queued_copy = takes_stream && frame.any_needs(Frame::kHostMemory);
  if (!context && may_have_queued_copy && plan.table.is_usable()) context.emplace(plan.table, kAnyDevice);
  if (context) retain_arrays(arguments, stream, takes_stream);
  return result.release();
}

}  // namespace

void run_thunk(const PythonPlan& plan, Thunk thunk, void** arguments, void* result) {
  const bool is_recorded = has_callbacks.load(std::memory_order_relaxed);
  if (is_recorded) [[unlikely]]
    begin_host_call(__builtin_frame_address(0));
  // Do not use WithoutGil: if the function calls pthread_exit, ~WithoutGil would take the GIL in a dying thread.
  PyThreadState* thread = PyEval_SaveThread();
  const std::optional<std::string> thrown = call_host_function(thunk, arguments, result);
  take_gil(thread);
  if (has_callbacks.load(std::memory_order_relaxed)) [[unlikely]]
    is_recorded ? end_host_call(__builtin_frame_address(0)) : end_unrecorded_host_call();
  if (thrown) fail("LaunchError", "%S\n  threw %s", plan.signature.get(), thrown->c_str());
}

void* current_stream_of(const PythonPlan& plan, const Frame& frame) {
  if (!plan.enter_device) return current_stream(plan.table, frame.frameworks(), frame.device());
  return as_address(own(on_device(plan, frame, [](PyObject* stream) { return Py_NewRef(stream); })).get());
}

Ref take_bytes(const EncodedValue& value) {
  if (!value.data) throw std::bad_alloc();
  PyObject* bytes = PyBytes_FromStringAndSize(value.data, static_cast<Py_ssize_t>(value.size));
  std::free(value.data);
  return own(bytes);
}

PyObject* call_host(const PythonPlan& plan, Arguments& arguments) {
  const Frame& frame = arguments.frame();
  const bool has_no_device = plan.is_plain() && !frame.has_needs() && !frame.stream_argument();
  return has_no_device && !plan.mirror ? run(plan, arguments, nullptr) : run_with_device(plan, arguments);
}

}  // namespace kilnjit
