// Loads a kernel into each context that uses it, and launches it. Thread-safe.
#pragma once

#include <functional>

#include "core/device_table.h"
#include "core/frame.h"

namespace kilnjit {

// Throws a Refusal unless the grid is a multiple of the cluster size on every axis.
void check_whole_clusters(const Extent& grid, const Extent& cluster);

// The kernel's context must be current. May throw LaunchFailure.
inline void launch(const ContextScope& context, LoadedKernel& kernel, const LaunchOptions& options, const Frame& frame,
                   void* stream) {
  frame.with_arguments(stream, [&](void** arguments) { context.table().launch(kernel, options, arguments, stream); });
}

class Kernel {
 public:
  // Loads the kernel into the current context. If threads race, a Loader may be called twice for one context.
  using Loader = std::function<LoadedKernel(int device, unsigned long long context_id)>;

  explicit Kernel(Loader load) : load_(std::move(load)) {}
  Kernel(const Kernel&) = delete;
  ~Kernel();

  // Returns the kernel as loaded in `context`, loading it first if necessary.
  LoadedKernel& in(const ContextScope& context);
  // Returns null if the kernel has not been loaded in `context`.
  LoadedKernel* find(const ContextScope& context) const;

 private:
  struct Node {
    unsigned long long context_id;
    LoadedKernel kernel;
    Node* next;
  };

  LoadedKernel& load(const DeviceTable& table, int device);

  std::atomic<Node*> first_{nullptr};  // The list only grows, so it can be read without a lock.
  const Loader load_;
};

}  // namespace kilnjit
