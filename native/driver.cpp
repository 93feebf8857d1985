#include "driver.h"

#include <dlfcn.h>

#include <unordered_map>

namespace kilnjit {
namespace {

Driver table;
bool opened = false;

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

ContextScope::ContextScope(int device) : device_(device) {
  static unsigned long long known_id;  // Saves asking for the same context's device at every launch.
  static int known_device = -1;
  if (driver().context_id(nullptr, &id_) == 0) {
    if (id_ != known_id || known_device < 0) {
      check(table.context_device(&known_device), "reading the current device");
      known_id = id_;
    }
    if (device_ < 0) device_ = known_device;
    if (device_ == known_device) return;
  }
  if (device_ < 0) device_ = 0;
  push_primary();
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
