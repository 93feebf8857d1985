#include "driver.h"

#include <dlfcn.h>

#include <unordered_map>

namespace kilnjit {
namespace {

Driver table;
bool opened = false;

// What is known of the context that was current last. It saves asking the driver at every launch.
struct {
  unsigned long long id, module_id;
  int device = -1;
} last_context;

template <class Function>
void resolve(void* library, Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) fail("LoadError", "the CUDA driver has no %s. kilnjit needs a driver for CUDA 12.0 or later.", name);
}

[[gnu::cold]] void open_driver() {
  const Ref handle = own(PyObject_CallNoArgs(imported("kilnjit.backends.cuda.driver", "handle").get()));
  void* library = as_address(handle.get());
  resolve(library, table.context_id, "cuCtxGetId");
  resolve(library, table.context_device, "cuCtxGetDevice");
  resolve(library, table.retain_primary, "cuDevicePrimaryCtxRetain");
  resolve(library, table.push_context, "cuCtxPushCurrent_v2");
  resolve(library, table.pop_context, "cuCtxPopCurrent_v2");
  resolve(library, table.get_attribute, "cuFuncGetAttribute");
  resolve(library, table.set_attribute, "cuFuncSetAttribute");
  resolve(library, table.pointer_attribute, "cuPointerGetAttribute");
  resolve(library, table.launch, "cuLaunchKernelEx");
  resolve(library, table.encode_tiled, "cuTensorMapEncodeTiled");
  resolve(library, table.stream_context, "cuStreamGetCtx");
  resolve(library, table.synchronize_stream, "cuStreamSynchronize");
  resolve(library, table.capture_info, "cuStreamGetCaptureInfo_v2");
  resolve(library, table.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  resolve(library, table.create_event, "cuEventCreate");
  resolve(library, table.record_event, "cuEventRecord");
  resolve(library, table.query_event, "cuEventQuery");
  resolve(library, table.destroy_event, "cuEventDestroy_v2");
  resolve(library, table.create_user_object, "cuUserObjectCreate");
  resolve(library, table.graph_retain_user_object, "cuGraphRetainUserObject");
  void* green = dlsym(library, "cuStreamGetGreenCtx");
  table.stream_green_context = reinterpret_cast<decltype(table.stream_green_context)>(green);
  opened = true;
}

}  // namespace

const Driver& driver() {
  if (!opened) open_driver();
  return table;
}

bool driver_usable() {
  try {
    driver();
  } catch (const PythonError&) {
    take_exception();
  }
  return opened;
}

void check(cuda::Result result, const char* action) {
  if (result)
    raise(own(PyObject_CallFunction(imported("kilnjit.backends.cuda.driver", "failure").get(), "is", result, action)));
}

void* graph_being_captured(void* stream) {
  int status = cuda::kCaptureNone;
  void* graph = nullptr;
  if (stream) driver().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  return status == cuda::kCaptureNone ? nullptr : graph;
}

void wait_for_stream(void* stream) {
  const auto synchronize = driver().synchronize_stream;
  PyThreadState* thread = PyEval_SaveThread();
  const cuda::Result result = synchronize(stream);
  take_gil(thread);
  check(result, "waiting for a stream");
}

ContextScope::ContextScope(int device) : device_(device) {
  if (driver().context_id(nullptr, &id_) == 0) {
    if (id_ != last_context.id || last_context.device < 0) inspect_current_context();
    if (device < 0 || device == last_context.device) {
      device_ = last_context.device;
      id_ = last_context.module_id;
      is_green_ = id_ != last_context.id;
      return;
    }
  }
  device_ = device < 0 ? 0 : device;
  push_primary();
}

[[gnu::cold]] void ContextScope::inspect_current_context() {
  const unsigned long long own_id = id_;
  check(table.context_device(&device_), "reading the current device");
  void* green = nullptr;
  if (table.stream_green_context && table.stream_green_context(nullptr, &green) == 0 && green) {
    push_primary();
    table.pop_context(&green);
    pushed_ = false;
  }
  last_context = {own_id, id_, device_};
}

void ContextScope::enter_module_context() {
  if (std::exchange(is_green_, false)) push_primary();
}

void ContextScope::push_primary() {
  static auto& primaries = *new std::unordered_map<int, void*>;
  void*& context = primaries[device_];
  // A second try revives a primary context that cudaDeviceReset has ended.
  for (bool fresh = !context;; fresh = true) {
    if (fresh) check(table.retain_primary(&context, device_), "creating the device's context");
    check(table.push_context(context), "entering the device's context");
    const cuda::Result result = table.context_id(nullptr, &id_);
    if (result == 0) break;
    void* popped;
    table.pop_context(&popped);
    if (fresh) check(result, "entering the device's context");
  }
  pushed_ = true;
}

ContextScope::~ContextScope() {
  void* popped;
  if (pushed_) table.pop_context(&popped);
}

}  // namespace kilnjit
