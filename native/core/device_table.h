// DeviceTable, the functions through which the core uses one type of device. The core knows nothing else about devices.
//
// The table holds only what is needed on each call. One-time work, such as loading a binary, belongs to the device's
// Platform (kilnjit/_devices/platform.py). The members' defaults suit a lone device whose `launch` is synchronous,
// so the simplest table sets only `name`, `device_type` and `launch`.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace kilnjit {

using Extent = std::array<unsigned, 3>;

constexpr int kAnyDevice = -1;
constexpr int32_t kNoMemory = INT32_MIN;  // No array has this device type.

struct LaunchOptions {
  // These limits hold on every GPU that CUDA 12 supports.
  static constexpr Extent kMaxGrid = {2147483647, 65535, 65535};
  static constexpr Extent kMaxBlock = {1024, 1024, 64};
  static constexpr Extent kMaxCluster = {64, 64, 64};
  static constexpr unsigned kMaxThreads = 1024;

  Extent grid;  // In blocks, even if the kernel has clusters.
  Extent block;
  std::optional<Extent> cluster;
  unsigned shared_bytes = 0;
  bool cooperative = false;
  bool pdl = false;

  bool is_empty() const { return grid[0] == 0 || grid[1] == 0 || grid[2] == 0; }
};

// A kernel that has been loaded into one context.
struct LoadedKernel {
  void* function;
  Extent grid_unit;  // The driver counts this kernel's grid in groups of this many blocks. Usually {1, 1, 1}.
  // Some devices make a kernel opt in to more shared memory or larger clusters. These fields avoid repeating an opt-in.
  std::atomic<unsigned> shared_limit{0};
  std::atomic<bool> allows_large_clusters{false};
};

// A context holds a device's loaded kernels.
struct Context {
  unsigned long long id;  // Never reused.
  int device;
  bool must_leave;  // True if `enter` changed the thread's context.
};

// A marker in a stream. The fence "passes" once the device has finished the work that was queued before it.
struct Fence {
  void* handle = nullptr;     // Null if no fence could be made. The caller must then wait for the stream.
  bool is_for_graph = false;  // The work is in a graph that can rerun, so the fence passes once the graph is destroyed.
};

// A DeviceTable's functions throw the next three errors. The device's Python Platform builds the error message.
struct DeviceError {
  const char* platform;
  int status;
  const char* action;  // A phrase such as "waiting for a stream".
};
struct DeviceUnavailable {
  const char* platform;
  int status;
  const char* missing;  // The library or function that was not found, or null if the driver could not start.
};
struct LaunchFailure {
  int status;
  void* function;
};

struct DeviceTable {
  const char* name;
  int32_t device_type;                 // The DLPack device type of the device's memory. Negative if DLPack has none.
  int32_t managed_type = kNoMemory;    // The DLPack device type of memory that the host can use too.
  bool takes_host_arrays = false;      // Host functions accept any host array, and kernels accept pinned ones.
  bool has_framework_streams = false;  // torch and CuPy have a current stream on this device.

  // Launches in the current context. It may block while the stream's queue is full.
  void (*launch)(LoadedKernel& kernel, const LaunchOptions& options, void** arguments, void* stream) = nullptr;
  void (*wait)(void* stream) = [](void*) {};

  // Makes one of the device's contexts current. With `for_loading`, picks the context that kernels are loaded into.
  Context (*enter)(int device, bool for_loading) = [](int, bool) { return Context{0, 0, false}; };
  void (*leave)() = nullptr;
  bool (*is_usable)() = [] { return true; };

  // Returns the device's address for pinned host memory, or null if the memory is unpinned. Needs a current context.
  void* (*map_host_memory)(int device, void* address) = [](int, void*) -> void* { return nullptr; };
  // Returns the number of multiprocessors that a stream is limited to, or 0 if the stream can use the whole device.
  int (*multiprocessor_limit)(int device, void* stream) = [](int, void*) { return 0; };

  // `has_passed` also frees the fence when it returns true. Only one thread at a time may call the next two functions.
  Fence (*new_fence)(void* stream) = [](void*) { return Fence{}; };
  bool (*has_passed)(void* handle) = nullptr;
  // Says whether a stream's work is being recorded in a graph.
  bool (*is_recording)(void* stream) = [](void*) { return false; };
  // Runs `work`, which may free memory, without breaking a graph recording that is in progress.
  void (*beside_recording)(void (*work)(void*), void* data) = [](void (*work)(void*), void* data) { work(data); };

  // Only calls from XLA need the next three. `copy` and `set_to_zero` run in stream order, and need a current context.
  void (*copy)(void* to, const void* from, size_t size, void* stream) = nullptr;
  void (*set_to_zero)(void* address, size_t size, void* stream) = nullptr;
  const char* (*status_name)(int status) = nullptr;
};

// Makes a context on `device` current for a scope, and then restores the previous context. If the thread's current
// context is already on `device`, nothing changes. kAnyDevice accepts a current context on any device.
class ContextScope {
 public:
  ContextScope(const DeviceTable& table, int device, bool for_loading = false)
      : table_(table), context_(table.enter(device, for_loading)) {}
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    if (context_.must_leave) table_.leave();
  }

  const DeviceTable& table() const { return table_; }
  unsigned long long id() const { return context_.id; }
  int device() const { return context_.device; }

 private:
  const DeviceTable& table_;
  const Context context_;
};

}  // namespace kilnjit
