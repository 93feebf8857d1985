#include "core/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

namespace kilnjit::cuda {
namespace {

constexpr const char* kLibraryName = "libcuda.so.1";

struct KnownContext {
  unsigned long long id;
  unsigned long long module_context_id;
  int device;
};

// The mutex guards the two maps. The maps are leaked, since threads may still launch kernels while the process exits.
std::mutex contexts_mutex;
auto& primary_contexts = *new std::unordered_map<int, void*>;
auto& known_contexts = *new std::unordered_map<unsigned long long, KnownContext>;
// Most launches use the same context as the previous launch. Caching that context avoids taking the lock.
std::atomic<const KnownContext*> last_context{nullptr};

template <class Function>
bool try_resolve(void* library, Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

template <class Function>
void resolve(void* library, Function*& function, const char* name) {
  if (!try_resolve(library, function, name)) throw DeviceUnavailable{kName, 0, name};
}

[[gnu::cold]] Driver open_driver() {
  void* library = dlopen(kLibraryName, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw DeviceUnavailable{kName, 0, kLibraryName};
  Result (*initialise)(unsigned flags);
  resolve(library, initialise, "cuInit");
  if (const Result result = initialise(0)) throw DeviceUnavailable{kName, result, nullptr};

  Driver table;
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
  resolve(library, table.set_memory, "cuMemsetD8Async");
  resolve(library, table.copy, "cuMemcpyAsync");
  resolve(library, table.error_name, "cuGetErrorName");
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
  try_resolve(library, table.stream_green_context, "cuStreamGetGreenCtx");
  try_resolve(library, table.green_resource, "cuGreenCtxGetDevResource");
  return table;
}

void* primary_context(int device, bool retain_again) {
  const std::lock_guard lock(contexts_mutex);
  void*& context = primary_contexts[device];
  if (!context || retain_again) check(driver().retain_primary(&context, device), "creating the device's context");
  return context;
}

unsigned long long push_primary_context(int device) {
  unsigned long long id;
  Result result = 0;
  // cudaDeviceReset destroys the primary context. So on failure, retain the context again, which recreates it.
  for (const bool retain_again : {false, true}) {
    check(driver().push_context(primary_context(device, retain_again)), "entering the device's context");
    result = driver().context_id(nullptr, &id);
    if (result == 0) return id;
    leave_context();
  }
  throw DeviceError{kName, result, "entering the device's context"};
}

[[gnu::cold]] const KnownContext& inspect_current_context(unsigned long long id) {
  KnownContext context{id, id, 0};
  check(driver().context_device(&context.device), "reading the current device");
  if (green_context_of(nullptr)) {
    context.module_context_id = push_primary_context(context.device);
    leave_context();
  }
  const std::lock_guard lock(contexts_mutex);
  const KnownContext& known = known_contexts.emplace(id, context).first->second;
  last_context.store(&known, std::memory_order_release);
  return known;
}

const KnownContext& current_context(unsigned long long id) {
  const KnownContext* last = last_context.load(std::memory_order_acquire);
  return last && last->id == id ? *last : inspect_current_context(id);
}

}  // namespace

const Driver& driver() {
  static const Driver table = open_driver();
  return table;
}

bool is_driver_usable() {
  try {
    driver();
    return true;
  } catch (const DeviceUnavailable&) {
    return false;
  }
}

void check(Result result, const char* action) {
  if (result != 0) throw DeviceError{kName, result, action};
}

void* green_context_of(void* stream) {
  void* green = nullptr;
  return driver().stream_green_context && driver().stream_green_context(stream, &green) == 0 ? green : nullptr;
}

Context enter_context(int device, bool for_loading) {
  unsigned long long current_id;
  const bool has_context = driver().context_id(nullptr, &current_id) == 0;
  if (has_context) {
    const KnownContext& current = current_context(current_id);
    if (device < 0) device = current.device;
    const bool is_green = current.module_context_id != current_id;
    if (device == current.device && !(for_loading && is_green)) return {current.module_context_id, device, false};
  }
  if (device < 0) device = 0;
  return {push_primary_context(device), device, true};
}

void leave_context() {
  void* popped;
  driver().pop_context(&popped);
}

}  // namespace kilnjit::cuda
