#include "core/rare_driver_calls.h"

#include <dlfcn.h>

#include "core/driver.h"
#include "core/errors.h"

namespace kilnjit {
namespace {

// CUdevResource, with room for it to grow.
struct Resource {
  alignas(8) char header[96];
  unsigned multiprocessor_count;
  char rest[412];
};
constexpr int kMultiprocessorResource = 1;  // CUdevResourceType

using GetResource = cuda::Result(void* green_context, Resource* resource, int type);
using Copy = cuda::Result(void* to, const void* from, size_t size, void* stream);

template <class Function>
[[gnu::cold]] Function* look_up(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw DriverUnavailable{name, 0};
  return reinterpret_cast<Function*>(function);
}

}  // namespace

int green_multiprocessor_count(int device, void* stream) {
  const Driver& calls = driver();
  void* green = nullptr;
  if (!calls.stream_green_context || calls.stream_green_context(stream, &green) != 0 || !green) return 0;
  if (!stream && device >= 0) {  // The default stream is the current context's, which may be on another device.
    int current_device;
    check(calls.context_device(&current_device), "reading the current device");
    if (current_device != device) return 0;
  }
  static GetResource* const get_resource = look_up<GetResource>("cuGreenCtxGetDevResource");
  Resource resource{};
  check(get_resource(green, &resource, kMultiprocessorResource), "counting a green context's multiprocessors");
  return static_cast<int>(resource.multiprocessor_count);
}

void copy_in_stream(void* to, const void* from, size_t size, void* stream) {
  static Copy* const copy = look_up<Copy>("cuMemcpyAsync");
  check(copy(to, from, size, stream), "copying numbers between the host and the device");
}

}  // namespace kilnjit
