#include "core/cuda/table.h"

#include <mutex>

#include "core/cuda/driver.h"
#include "core/cuda/fences.h"
#include "core/dlpack_abi.h"
#include "core/kernel.h"

namespace kilnjit::cuda {
namespace {

// Every GPU with clusters supports this many blocks per cluster. A kernel must opt in to larger clusters.
constexpr unsigned kPortableClusterSize = 8;
constexpr Extent kOneBlock = {1, 1, 1};

std::mutex shared_limit_mutex;

void check_launch(Result result, const LoadedKernel& kernel) {
  if (result != 0) [[unlikely]]
    throw LaunchFailure{result, kernel.function};
}

[[gnu::cold]] Extent counted_in_clusters(const Extent& grid, const Extent& cluster) {
  check_whole_clusters(grid, cluster);
  return {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
}

// Raises the kernel's limit on dynamic shared memory to at least `bytes`. The limit is never lowered, because another
// thread or another Kernel object may be launching the same function with more shared memory.
[[gnu::cold]] void allow_shared_memory(LoadedKernel& kernel, unsigned bytes) {
  const std::lock_guard lock(shared_limit_mutex);
  int limit = 0;
  check_launch(driver().get_attribute(&limit, kMaxDynamicSharedBytes, kernel.function), kernel);
  if (static_cast<unsigned>(limit) < bytes) {
    limit = static_cast<int>(bytes);
    check_launch(driver().set_attribute(kernel.function, kMaxDynamicSharedBytes, limit), kernel);
  }
  kernel.shared_limit.store(static_cast<unsigned>(limit), std::memory_order_release);
}

[[gnu::cold]] void allow_large_clusters(LoadedKernel& kernel) {
  check_launch(driver().set_attribute(kernel.function, kNonPortableClusterSize, 1), kernel);
  kernel.allows_large_clusters = true;
}

void launch_kernel(LoadedKernel& kernel, const LaunchOptions& options, void** arguments, void* stream) {
  // `options.grid` counts blocks, but the driver counts clusters if the kernel is declared with CUDA's __block_size__.
  const Extent& unit = kernel.grid_unit;
  const Extent grid = unit == kOneBlock ? options.grid : counted_in_clusters(options.grid, unit);
  if (options.shared_bytes > kernel.shared_limit.load(std::memory_order_acquire)) {
    allow_shared_memory(kernel, options.shared_bytes);
  }

  LaunchAttribute attributes[3];
  unsigned attribute_count = 0;
  if (options.cluster) {
    const auto [x, y, z] = *options.cluster;
    attributes[attribute_count++] = {kClusterDimension, {x, y, z}};
    if (x * y * z > kPortableClusterSize && !kernel.allows_large_clusters) allow_large_clusters(kernel);
  }
  if (options.cooperative) attributes[attribute_count++] = {kCooperative, {1}};
  if (options.pdl) attributes[attribute_count++] = {kProgrammaticSerialization, {1}};

  const LaunchConfig config{
      .grid = {grid[0], grid[1], grid[2]},
      .block = {options.block[0], options.block[1], options.block[2]},
      .shared_bytes = options.shared_bytes,
      .stream = stream,
      .attributes = attribute_count > 0 ? attributes : nullptr,
      .attribute_count = attribute_count,
  };
  check_launch(driver().launch(&config, kernel.function, arguments, nullptr), kernel);
}

void wait(void* stream) { check(driver().synchronize_stream(stream), "waiting for a stream"); }

void* map_host_memory(int, void* address) {
  void* mapped = nullptr;
  return driver().pointer_attribute(&mapped, kDevicePointer, address) == 0 ? mapped : nullptr;
}

// Only a green context can restrict a stream to some of the GPU's multiprocessors.
int multiprocessor_limit(int device, void* stream) {
  void* green = green_context_of(stream);
  if (!green) return 0;
  if (!stream && device >= 0) {  // The default stream uses the current context, which may be on another device.
    int current_device;
    check(driver().context_device(&current_device), "reading the current device");
    if (current_device != device) return 0;
  }
  Resource resource{};
  check(driver().green_resource(green, &resource, kMultiprocessorResource),
        "counting a green context's multiprocessors");
  return static_cast<int>(resource.multiprocessor_count);
}

void copy(void* to, const void* from, size_t size, void* stream) {
  check(driver().copy(to, from, size, stream), "copying numbers between the host and the device");
}

void set_to_zero(void* address, size_t size, void* stream) {
  check(driver().set_memory(address, 0, size, stream), "clearing an output");
}

const char* status_name(int status) {
  const char* name;
  return driver().error_name(status, &name) == 0 ? name : nullptr;
}

}  // namespace

const DeviceTable table{
    .name = kName,
    .device_type = dlpack::kCuda,
    .managed_type = dlpack::kCudaManaged,
    .takes_host_arrays = true,
    .has_framework_streams = true,
    .launch = launch_kernel,
    .wait = wait,
    .enter = enter_context,
    .leave = leave_context,
    .is_usable = is_driver_usable,
    .map_host_memory = map_host_memory,
    .multiprocessor_limit = multiprocessor_limit,
    .new_fence = new_fence,
    .has_passed = has_passed,
    .is_recording = is_recording,
    .beside_recording = beside_recording,
    .copy = copy,
    .set_to_zero = set_to_zero,
    .status_name = status_name,
};

bool is_managed_memory(void* address) {
  unsigned is_managed = 0;
  return address && driver().pointer_attribute(&is_managed, kIsManaged, address) == 0 && is_managed;
}

}  // namespace kilnjit::cuda
