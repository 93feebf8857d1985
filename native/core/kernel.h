// Launches a kernel with a packed frame. Any number of threads may do so at once.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>

#include "core/driver.h"
#include "core/frame.h"

namespace kilnjit {

using Extent = std::array<unsigned, 3>;

struct LaunchOptions {
  // These limits hold on every GPU that CUDA 12 supports.
  static constexpr Extent kMaxGrid = {2147483647, 65535, 65535};
  static constexpr Extent kMaxBlock = {1024, 1024, 64};
  static constexpr Extent kMaxCluster = {64, 64, 64};
  static constexpr unsigned kMaxThreads = 1024;

  Extent grid;  // It counts blocks, even if the kernel has clusters.
  Extent block;
  std::optional<Extent> cluster;
  unsigned shared_bytes = 0;
  bool cooperative = false;
  bool pdl = false;

  bool is_empty() const { return grid[0] == 0 || grid[1] == 0 || grid[2] == 0; }
  // Refuses a grid that is not made of whole clusters.
  void check() const;
};

// The driver has refused a launch.
struct LaunchFailure {
  cuda::Result result;
  void* function;
};

// This is a kernel that has been loaded in one context.
class LoadedKernel {
 public:
  struct Handle {
    void* function;
    Extent grid_unit;  // The driver launches this many blocks for each one in the grid that it is given.
  };

  // The kernel's context must be current. This can throw LaunchFailure, and may block while the stream's queue is full.
  void launch(const LaunchOptions& options, const Frame& frame, void* stream);

 private:
  friend class Kernel;
  LoadedKernel(unsigned long long context_id, Handle handle) : context_id_(context_id), handle_(handle) {}

  void allow_shared_memory(unsigned bytes);
  void allow_large_clusters();
  void check(cuda::Result result) const;

  const unsigned long long context_id_;
  const Handle handle_;
  std::atomic<unsigned> shared_limit_{0};
  std::atomic<bool> allows_large_clusters_{false};
  LoadedKernel* next_ = nullptr;
};

// A Kernel keeps one LoadedKernel for each context that has used it so far.
class Kernel {
 public:
  // A loader is called with the context current. It may be called twice for one context if threads race.
  using Loader = std::function<LoadedKernel::Handle(int device, unsigned long long context_id)>;

  explicit Kernel(Loader load) : load_(std::move(load)) {}
  Kernel(const Kernel&) = delete;
  ~Kernel();

  // Returns the kernel in that context, and loads it there if this is its first use.
  LoadedKernel& in(const ContextScope& context);
  // Returns null if the kernel has not been loaded in that context.
  LoadedKernel* find(const ContextScope& context) const;

 private:
  LoadedKernel& load(int device);

  std::atomic<LoadedKernel*> first_{nullptr};  // The list only grows, so it can be read without a lock.
  const Loader load_;
};

}  // namespace kilnjit
