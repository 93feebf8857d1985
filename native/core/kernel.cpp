#include "core/kernel.h"

#include <mutex>

#include "core/errors.h"

namespace kilnjit {
namespace {

// Every GPU with clusters supports this many blocks in one. A kernel must opt in before it can use more.
constexpr unsigned kPortableClusterSize = 8;
constexpr Extent kOneBlock = {1, 1, 1};

std::mutex shared_limit_mutex;

void check_whole_clusters(const Extent& grid, const Extent& cluster) {
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] % cluster[axis] != 0) {
      refuse("cluster", {grid[0], grid[1], grid[2], cluster[0], cluster[1], cluster[2]});
    }
  }
}

[[gnu::cold]] Extent counted_in_clusters(const Extent& grid, const Extent& cluster) {
  check_whole_clusters(grid, cluster);
  return {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
}

}  // namespace

void LaunchOptions::check() const {
  if (cluster) check_whole_clusters(grid, *cluster);
}

void LoadedKernel::launch(const LaunchOptions& options, const Frame& frame, void* stream) {
  const Extent& unit = handle_.grid_unit;
  // Callers always give the grid in blocks, but for a kernel with __block_size__ the driver wants it in clusters.
  const Extent grid = unit == kOneBlock ? options.grid : counted_in_clusters(options.grid, unit);
  if (options.shared_bytes > shared_limit_.load(std::memory_order_acquire)) allow_shared_memory(options.shared_bytes);

  cuda::LaunchAttribute attributes[3];
  unsigned attribute_count = 0;
  if (options.cluster) {
    const auto [x, y, z] = *options.cluster;
    attributes[attribute_count++] = {cuda::kClusterDimension, {x, y, z}};
    if (x * y * z > kPortableClusterSize && !allows_large_clusters_) allow_large_clusters();
  }
  if (options.cooperative) attributes[attribute_count++] = {cuda::kCooperative, {1}};
  if (options.pdl) attributes[attribute_count++] = {cuda::kProgrammaticSerialization, {1}};

  const cuda::LaunchConfig config{
      .grid = {grid[0], grid[1], grid[2]},
      .block = {options.block[0], options.block[1], options.block[2]},
      .shared_bytes = options.shared_bytes,
      .stream = stream,
      .attributes = attribute_count > 0 ? attributes : nullptr,
      .attribute_count = attribute_count,
  };
  frame.with_arguments(stream, [&](void** arguments) {
    const cuda::Result result = driver().launch(&config, handle_.function, arguments, nullptr);
    check(result);
  });
}

// Raises the kernel's limit on dynamic shared memory to at least `bytes`. The limit is never lowered, because another
// thread or another Kernel object may be launching the same function with more.
[[gnu::cold]] void LoadedKernel::allow_shared_memory(unsigned bytes) {
  const std::lock_guard lock(shared_limit_mutex);
  int limit = 0;
  check(driver().get_attribute(&limit, cuda::kMaxDynamicSharedBytes, handle_.function));
  if (static_cast<unsigned>(limit) < bytes) {
    limit = static_cast<int>(bytes);
    check(driver().set_attribute(handle_.function, cuda::kMaxDynamicSharedBytes, limit));
  }
  shared_limit_.store(static_cast<unsigned>(limit), std::memory_order_release);
}

[[gnu::cold]] void LoadedKernel::allow_large_clusters() {
  check(driver().set_attribute(handle_.function, cuda::kNonPortableClusterSize, 1));
  allows_large_clusters_ = true;
}

void LoadedKernel::check(cuda::Result result) const {
  if (result != 0) [[unlikely]]
    throw LaunchFailure{result, handle_.function};
}

Kernel::~Kernel() {
  LoadedKernel* loaded = first_;
  while (loaded) {
    LoadedKernel* next = loaded->next_;
    delete loaded;
    loaded = next;
  }
}

LoadedKernel* Kernel::find(const ContextScope& context) const {
  for (LoadedKernel* loaded = first_.load(std::memory_order_acquire); loaded; loaded = loaded->next_) {
    if (loaded->context_id_ == context.id()) return loaded;
  }
  return nullptr;
}

LoadedKernel& Kernel::in(const ContextScope& context) {
  LoadedKernel* loaded = find(context);
  return loaded ? *loaded : load(context.device());
}

[[gnu::cold]] LoadedKernel& Kernel::load(int device) {
  ContextScope context(device);
  context.enter_module_context();
  const LoadedKernel::Handle handle = load_(device, context.id());
  auto* loaded = new LoadedKernel(context.id(), handle);
  loaded->next_ = first_;
  // Push the new kernel onto the front of the list. If another thread pushes first, the exchange fails and stores the
  // new front in `next_`, ready for the next try.
  while (!first_.compare_exchange_weak(loaded->next_, loaded)) {
  }
  return *loaded;
}

}  // namespace kilnjit
