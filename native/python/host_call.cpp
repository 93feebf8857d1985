#include "python/host_call.h"

#include <cstring>
#include <optional>

#include "core/driver.h"
#include "core/host_function.h"
#include "core/numbers.h"
#include "python/numbers.h"
#include "python/stream.h"
#include "python/untraced.h"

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
    default: return PyBytes_FromStringAndSize(bytes, plan.result.size);
  }
}

PyObject* run(const PythonPlan& plan, const Frame& frame, void* stream) {
  const Scratch result(plan.result.size);
  frame.with_arguments(stream, [&](void** packed) {
    // This does not use WithoutGil, whose destructor would take the GIL even if the function calls pthread_exit.
    PyThreadState* thread = PyEval_SaveThread();
    const std::optional<std::string> thrown = call_host_function(plan, packed, result.data());
    take_gil(thread);
    if (thrown) fail("LaunchError", "%S\n  threw %s", plan.signature.get(), thrown->c_str());
  });
  return unpack_result(plan, result.data());
}

// This does what `with plan.enter_device(device) as stream` would do around the call.
PyObject* run_on_npu(const PythonPlan& plan, const Frame& frame) {
  const Untraced untraced;
  const Ref scope = own(PyObject_CallFunction(plan.enter_device.get(), "i", frame.device()));
  const Ref entered = own(PyObject_CallMethod(scope.get(), "__enter__", nullptr));
  void* stream = as_address(entered.get());
  Ref result(guarded([&] { return run(plan, frame, stream); }));
  const Ref error = take_exception();
  own(PyObject_CallMethod(scope.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (!result) raise(error);
  return result.release();
}

// Plain C++ reads managed memory on the host, so the device work that writes it must have finished.
void wait_for_managed_memory(Arguments& arguments) {
  const Frame& frame = arguments.frame();
  const ContextScope context(frame.device());
  void* stream = current_stream(frame.frameworks(), frame.device());
  arguments.order_arrays_before(stream);
  wait_for_stream(stream);
}

// The function may have left work in its stream. If it takes no stream, the default one is the best guess.
void retain_arrays(Arguments& arguments, void* stream, bool takes_stream) {
  Frame& frame = arguments.frame();
  if (frame.stream_argument()) arguments.note_named_stream(stream);
  if (frame.any_needs(Frame::kHostMemory)) frame.find_pinned_memory();
  // An event in the default stream would end the capture of a graph.
  if (!takes_stream && frame.any_needs(Frame::kKeepingAlive) && is_framework_capturing()) return;
  arguments.retain_arrays(stream);
}

}  // namespace

PyObject* call_host(const PythonPlan& plan, Arguments& arguments) {
  const Frame& frame = arguments.frame();
  if (plan.target == Target::npu_host) return run_on_npu(plan, frame);

  // The CUDA runtime works in the current context, so that must be the context of the arrays.
  std::optional<ContextScope> context;
  if (plan.target == Target::cuda_host && frame.device() >= 0) context.emplace(frame.device());
  const bool uses_current_stream = frame.any_needs(Frame::kCurrentStream);
  void* stream = frame.stream_argument().value_or(nullptr);
  if (uses_current_stream) stream = current_stream(frame.frameworks(), frame.device());
  if (plan.target == Target::host && frame.any_needs(Frame::kManagedMemory)) wait_for_managed_memory(arguments);
  arguments.order_arrays_before(stream);

  Ref result = own(run(plan, frame, stream));

  // A call with only host memory leaves the driver alone, unless it has a stream and so may have queued a copy.
  const bool takes_stream = uses_current_stream || frame.stream_argument();
  const bool may_have_queued_copy = takes_stream && frame.any_needs(Frame::kHostMemory);
  if (!context && may_have_queued_copy && is_driver_usable()) context.emplace(kAnyDevice);
  if (context) retain_arrays(arguments, stream, takes_stream);
  return result.release();
}

}  // namespace kilnjit
