#include "core/kernel.h"

#include <utility>

#include "core/errors.h"

namespace kilnjit {

void check_whole_clusters(const Extent& grid, const Extent& cluster) {
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] % cluster[axis] != 0) {
      refuse("cluster", {grid[0], grid[1], grid[2], cluster[0], cluster[1], cluster[2]});
    }
  }
}

Kernel::~Kernel() {
  Node* node = first_;
  while (node) delete std::exchange(node, node->next);
}

LoadedKernel* Kernel::find(const ContextScope& context) const {
  for (Node* node = first_.load(std::memory_order_acquire); node; node = node->next) {
    if (node->context_id == context.id()) return &node->kernel;
  }
  return nullptr;
}

LoadedKernel& Kernel::in(const ContextScope& context) {
  LoadedKernel* loaded = find(context);
  return loaded ? *loaded : load(context.table(), context.device());
}

[[gnu::cold]] LoadedKernel& Kernel::load(const DeviceTable& table, int device) {
  constexpr bool kForLoading = true;
  const ContextScope context(table, device, kForLoading);
  auto* node = new Node{context.id(), load_(device, context.id()), first_};
  while (!first_.compare_exchange_weak(node->next, node)) {
  }
  return node->kernel;
}

}  // namespace kilnjit
