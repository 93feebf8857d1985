// The table of functions through which the core uses a kind of device. The core knows nothing else about devices.
//
// The table has what a call needs while it runs. Whatever happens once, such as loading a binary, is in the device's
// Platform (kilnjit/_devices/platform.py). The defaults describe one device that finishes its work before `launch`
// returns, so the simplest table has only a name, a type of memory and `launch`.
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

// A kernel in one context.
struct LoadedKernel {
  void* function;
  Extent grid_unit;  // The device launches this many blocks for each one in the grid that it is given.
  // If a device needs a kernel to opt in to higher limits, it records them here so that it asks only once.
  std::atomic<unsigned> shared_limit{0};
  std::atomic<bool> allows_large_clusters{false};
};

// A context holds a device's loaded kernels.
struct Context {
  unsigned long long id;  // Never reused.
  int device;
  bool must_leave;  // True if `enter` changed the thread's context.
};

// A fence passes once the device is done with the work that was in a stream.
struct Fence {
  void* handle = nullptr;     // If null, the caller must wait for the stream instead.
  bool is_for_graph = false;  // The work is part of a graph, so the fence passes when the graph is destroyed.
};

// The table's functions throw these. The Platform with the table's name builds the error message.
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
  int32_t device_type;                 // The DLPack device type of its memory, or a negative number if there is none.
  int32_t managed_type = kNoMemory;    // The DLPack device type of memory that the host can use too.
  bool takes_host_arrays = false;      // Host functions accept any host array, and kernels accept pinned ones.
  bool has_framework_streams = false;  // torch and CuPy have a current stream on this device.

  // Launches in the current context. It may block while the stream's queue is full.
  void (*launch)(LoadedKernel& kernel, const LaunchOptions& options, void** arguments, void* stream) = nullptr;
  void (*wait)(void* stream) = [](void*) {};

  // Makes one of the device's contexts current. With `for_loading`, it picks the one that kernels are loaded into.
  Context (*enter)(int device, bool for_loading) = [](int, bool) { return Context{0, 0, false}; };
  void (*leave)() = nullptr;
  bool (*is_usable)() = [] { return true; };

  // Returns the address at which a device sees host memory, or null if it is not pinned. A context must be current.
  void* (*map_host_memory)(int device, void* address) = [](int, void*) -> void* { return nullptr; };
  // Returns the number of multiprocessors that a stream is limited to, or 0 if it has the whole device.
  int (*multiprocessor_limit)(int device, void* stream) = [](int, void*) { return 0; };

  // `has_passed` frees a fence that has passed. Only one thread at a time may call these two.
  Fence (*new_fence)(void* stream) = [](void*) { return Fence{}; };
  bool (*has_passed)(void* handle) = nullptr;
  // Says whether a stream's work is being recorded in a graph.
  bool (*is_recording)(void* stream) = [](void*) { return false; };
  // Runs `work`, which may free memory, without breaking a graph recording that is in progress.
  void (*beside_recording)(void (*work)(void*), void* data) = [](void (*work)(void*), void* data) { work(data); };

  // Only calls from XLA need these. `copy` and `set_to_zero` run in stream order, and need a current context.
  void (*copy)(void* to, const void* from, size_t size, void* stream) = nullptr;
  void (*set_to_zero)(void* address, size_t size, void* stream) = nullptr;
  const char* (*status_name)(int status) = nullptr;
};

// Makes a context current for a scope, and then restores the thread's own. If the thread's context is already on that
// device, it is used as it is. kAnyDevice accepts whatever context the thread has.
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
