// The toy device's driver. The host cannot touch its memory, which is accessible only during a launch or a copy.
#include <sys/mman.h>

#include <cstring>

#include "core/device_table.h"

namespace {

constexpr size_t kMemoryBytes = 64 << 20;
constexpr int kDeviceType = 4;  // DLPack's number for OpenCL.
char* const memory = static_cast<char*>(mmap(nullptr, kMemoryBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
size_t used_bytes = 0;

struct Accessible {
  Accessible() { mprotect(memory, kMemoryBytes, PROT_READ | PROT_WRITE); }
  ~Accessible() { mprotect(memory, kMemoryBytes, PROT_NONE); }
};

struct ToyKernel {
  void (*thunk)(void** arguments, void* result);
  unsigned* thread;  // The kernel reads its thread's number here.
};

void launch(kilnjit::LoadedKernel& loaded, const kilnjit::LaunchOptions& options, void** arguments, void*) {
  constexpr int kTooManyThreads = 7;
  if (options.block[0] > 64) throw kilnjit::LaunchFailure{kTooManyThreads, loaded.function};
  const Accessible accessible;
  const ToyKernel& kernel = *static_cast<ToyKernel*>(loaded.function);
  for (*kernel.thread = 0; *kernel.thread < options.grid[0] * options.block[0]; ++*kernel.thread) {
    kernel.thunk(arguments, nullptr);
  }
}

constexpr kilnjit::DeviceTable table{.name = "toy", .device_type = kDeviceType, .launch = launch};

}  // namespace

extern "C" uintptr_t table_address() { return reinterpret_cast<uintptr_t>(&table); }

extern "C" uintptr_t new_kernel(uintptr_t thunk, uintptr_t thread) {
  auto* kernel = new ToyKernel{reinterpret_cast<decltype(ToyKernel::thunk)>(thunk), reinterpret_cast<unsigned*>(thread)};
  return reinterpret_cast<uintptr_t>(kernel);
}

extern "C" uintptr_t allocate(size_t size) {
  char* start = memory + used_bytes;
  used_bytes += (size + 255) / 256 * 256;
  return used_bytes <= kMemoryBytes ? reinterpret_cast<uintptr_t>(start) : 0;
}

extern "C" void copy(uintptr_t to, uintptr_t from, size_t size) {
  const Accessible accessible;
  std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
}
