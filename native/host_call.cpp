#include "host_call.h"

#include <cxxabi.h>

#include <cstring>
#include <optional>
#include <string>

#include "binary.h"
#include "driver.h"
#include "numbers.h"
#include "untraced.h"

namespace kilnjit {
namespace {

// Describes the exception being handled.
[[gnu::cold]] std::string describe_exception() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  const std::string name = type ? demangle(type->name()) : "an exception";
  try {
    throw;
  } catch (const std::exception& error) {
    return name + ": " + error.what();
  } catch (const std::string& text) {
    return text;
  } catch (const char* text) {
    return text ? text : name;
  } catch (...) {
    return name;
  }
}

void run(const Plan& plan, void** arguments, void* result) {
  std::optional<std::string> thrown;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    plan.thunk(arguments, result);
  } catch (const abi::__forced_unwind&) {  // pthread_exit must pass through.
    throw;
  } catch (...) {
    thrown = describe_exception();
  }
  take_gil(thread);
  if (thrown) fail("LaunchError", "%S\n  threw %s", plan.signature.get(), thrown->c_str());
}

PyObject* unpack_result(const Plan& plan, const char* bytes) {
  const Parameter& type = plan.result;
  switch (type.kind) {
    case Kind::none: Py_RETURN_NONE;
    case Kind::integer:
    case Kind::real:
    case Kind::complex: return unpack_number(type, bytes);
    case Kind::pointer:
    case Kind::stream:
    case Kind::text: {
      char* address;
      std::memcpy(&address, bytes, sizeof address);
      if (!address) Py_RETURN_NONE;
      if (type.kind != Kind::text) return PyLong_FromVoidPtr(address);
      return PyUnicode_DecodeUTF8(address, static_cast<Py_ssize_t>(std::strlen(address)), "surrogateescape");
    }
    case Kind::status: {
      Ref status = own(unpack_number(type, bytes));
      if (PyObject_IsTrue(status.get())) raise(own(PyObject_CallOneArg(plan.load.get(), status.get())));
      return status.release();
    }
    default: return PyBytes_FromStringAndSize(bytes, type.size);
  }
}

PyObject* run_on(void* stream, const Plan& plan, Frame& frame) {
  const Scratch result(plan.result.size);
  frame.with_arguments(stream, [&](void** arguments) { run(plan, arguments, result.data()); });
  return unpack_result(plan, result.data());
}

PyObject* run_on_npu(const Plan& plan, Frame& frame) {
  const Untraced untraced;
  const Ref scope = own(PyObject_CallFunction(plan.load.get(), "i", frame.device));
  void* stream = as_address(own(PyObject_CallMethod(scope.get(), "__enter__", nullptr)).get());
  Ref result(guarded([&] { return run_on(stream, plan, frame); }));
  const Ref error = take_exception();
  own(PyObject_CallMethod(scope.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (!result) raise(error);
  return result.release();
}

// Plain C++ reads managed memory on the host, so the work that writes it must have run.
void wait_for_managed_memory(Frame& frame) {
  const ContextScope context(frame.device);
  void* stream = current_stream(frame.frameworks, frame.device);
  frame.order_arrays_before(stream);
  wait_for_stream(stream);
}

// The function may have left work in its stream. If it takes none, the default stream is the best guess.
void retain_arrays(Frame& frame, void* stream, bool takes_stream) {
  if (frame.stream_argument) frame.note_named_stream(stream);
  if (frame.has(Frame::kHostMemory)) frame.note_pinned_memory();
  if (takes_stream || !frame.has(Frame::kUnprotected) || !framework_is_capturing()) frame.retain_arrays(stream);
}

}  // namespace

PyObject* call_host(const Plan& plan, Frame& frame) {
  if (plan.target == Target::npu_host) return run_on_npu(plan, frame);
  // The CUDA runtime works in the current context, so that must be the arrays'. A call with only host
  // memory leaves the driver alone, unless it has a stream too.
  std::optional<ContextScope> context;
  if (plan.target == Target::cuda_host && frame.device >= 0) context.emplace(frame.device);
  void* stream = frame.stream_argument.value_or(nullptr);
  // Device -1 asks a framework about its current device.
  if (frame.has(Frame::kCurrentStream)) stream = current_stream(frame.frameworks, frame.device);
  if (plan.target == Target::host && frame.has(Frame::kManaged)) wait_for_managed_memory(frame);
  frame.order_arrays_before(stream);
  Ref result = own(run_on(stream, plan, frame));
  const bool takes_stream = frame.stream_argument || frame.has(Frame::kCurrentStream);
  if (!context && takes_stream && frame.has(Frame::kHostMemory) && driver_usable()) context.emplace(-1);
  if (context) retain_arrays(frame, stream, takes_stream);
  return result.release();
}

}  // namespace kilnjit
