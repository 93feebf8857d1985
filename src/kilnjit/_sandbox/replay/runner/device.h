// One class for each kind of device: the host, a GPU and an NPU. Each loads the captured binary, copies memory to and
// from its device, and makes the call.
// The devices' runtimes are opened with dlopen, so that building this program needs no toolkit.
#pragma once

#include <dlfcn.h>
#include <kilnjit/detail/tensor_map_bit.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>

#include "call.h"

[[noreturn]] inline void fail(const std::string& why) {
  std::fprintf(stderr, "FAILED: %s\n", why.c_str());
  std::exit(1);
}

class Library {
 public:
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_NOW)) {
    if (!handle_) fail(dlerror());
  }

  void* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (!address) fail(dlerror());
    return address;
  }

  // Calls a function that returns a status, and ends the program unless the status is zero.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(find(name));
    const int status = function(arguments...);
    if (status != 0) fail(std::string(name) + " gave error " + std::to_string(status));
  }

 private:
  void* handle_;
};

enum class Direction { to_device, to_host };

// Runs a call on the host. Gpu and Npu derive from this class, and override the methods that differ.
class Device {
 public:
  virtual ~Device() = default;
  virtual void load() { thunk_ = *static_cast<Thunk*>(Library(kBinary).find(kSymbol)); }
  virtual void call(void** arguments, void* result) { thunk_(arguments, result); }
  virtual void synchronize() {}
  virtual void copy(const Region&, Direction, char* to, const char* from, size_t size) { std::memcpy(to, from, size); }

  // Allocates memory for a region and returns the region's address. The region sits at the very end of the allocation,
  // so that a sanitizer reports even a one-byte overrun.
  virtual char* place(const Region& region) {
    const size_t size = std::max<size_t>(region.remainder + region.size, 1);
    return allocate(region.memory, size) + region.remainder;
  }

  void* stream = nullptr;

 protected:
  virtual char* allocate(Memory, size_t size) {
    void* address;
    if (posix_memalign(&address, kAlignment, size)) fail("there is not enough memory");
    return allocations_.emplace_back(static_cast<char*>(address));
  }

 private:
  using Thunk = void (*)(void** arguments, void* result);
  static constexpr size_t kAlignment = 256;

  Thunk thunk_ = nullptr;
  // This list is never destroyed, so the allocations stay reachable and a sanitizer reports no leak.
  static inline std::vector<char*>& allocations_ = *new std::vector<char*>;
};

class Gpu : public Device {
 public:
  explicit Gpu(int index) {
    void* context;
    cuda_.call("cuInit", 0);
    cuda_.call("cuDevicePrimaryCtxRetain", &context, index);
    cuda_.call("cuCtxPushCurrent_v2", context);
  }

  void load() override {
    if (!kIsKernel) return Device::load();
    std::ifstream file(kBinary, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    if (image.empty()) fail(std::string(kBinary) + " is missing");
    cuda_.call("cuModuleLoadData", &module_, image.data());
    cuda_.call("cuModuleGetFunction", &function_, module_, find_kernel_symbol(image).c_str());
  }

  void call(void** arguments, void* result) override {
    if (!kIsKernel) return Device::call(arguments, result);
    const auto& [grid, block, shared_bytes, cluster, cooperative, pdl] = kLaunch;
    std::vector<Attribute> attributes;
    if (cluster[0]) attributes.push_back({kClusterDimension, {cluster[0], cluster[1], cluster[2]}});
    if (cooperative) attributes.push_back({kCooperative, {1}});
    if (pdl) attributes.push_back({kProgrammaticSerialization, {1}});
    if (shared_bytes) cuda_.call("cuFuncSetAttribute", function_, kMaxDynamicSharedBytes, shared_bytes);
    if (kNeedsLargeClusters) cuda_.call("cuFuncSetAttribute", function_, kNonPortableClusterSize, 1);
    Config config{};
    std::copy_n(grid, 3, config.grid);
    std::copy_n(block, 3, config.block);
    config.shared_bytes = shared_bytes;
    config.stream = stream;
    config.attributes = attributes.data();
    config.attribute_count = static_cast<unsigned>(attributes.size());
    const bool is_empty = grid[0] == 0 || grid[1] == 0 || grid[2] == 0;
    if (!is_empty) cuda_.call("cuLaunchKernelEx", &config, function_, arguments, nullptr);
  }

  void encode_tensor_map(void* to, const TensorMap& map, char* address) {
    const unsigned rank = static_cast<unsigned>(map.shape.size());
    const unsigned element_strides[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
    uint64_t strides[kMaxTensorMapRank] = {};
    std::copy(map.strides.begin(), map.strides.end(), strides);
    cuda_.call("cuTensorMapEncodeTiled", to, map.type, rank, address, map.shape.data(), strides, map.box.data(),
               element_strides, kInterleaveNone, map.swizzle, map.l2_promotion, map.oob_fill);
    // Apply the same fix to the driver's tensor map as kilnjit does. tensor_map_bit.h explains why.
    kilnjit::clear_unsafe_bit(to, map.type, static_cast<int>(rank), map.shape.data(), strides);
  }

  void synchronize() override { cuda_.call("cuCtxSynchronize"); }

  void copy(const Region& region, Direction direction, char* to, const char* from, size_t size) override {
    if (region.memory == Memory::host) return Device::copy(region, direction, to, from, size);
    cuda_.call(direction == Direction::to_device ? "cuMemcpyHtoD_v2" : "cuMemcpyDtoH_v2", to, from, size);
  }

  char* place(const Region& region) override {
    const bool is_variable = region.symbol[0] != '\0';
    if (!is_variable) return Device::place(region);
    char* address;
    size_t size;
    cuda_.call("cuModuleGetGlobal_v2", &address, &size, module_, region.symbol);
    if (size != region.size) fail(std::string(region.symbol) + " has a different size than when it was captured");
    return address;
  }

 private:
  // These constants and structs mirror those of cuda.h.
  static constexpr int kCooperative = 2, kClusterDimension = 4, kProgrammaticSerialization = 6;  // Launch attributes.
  static constexpr int kMaxDynamicSharedBytes = 8, kNonPortableClusterSize = 14;                 // Function attributes.
  static constexpr int kDeviceMap = 2, kAttachGlobal = 1;                                        // Allocation flags.
  static constexpr int kInterleaveNone = 0, kMaxTensorMapRank = 5;
  struct Attribute {
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    const Attribute* attributes;
    unsigned attribute_count;
  };

  char* allocate(Memory memory, size_t size) override {
    char* address = nullptr;
    if (memory == Memory::host) cuda_.call("cuMemHostAlloc", &address, size, kDeviceMap);
    if (memory == Memory::managed) cuda_.call("cuMemAllocManaged", &address, size, kAttachGlobal);
    if (memory == Memory::cuda) cuda_.call("cuMemAlloc_v2", &address, size);
    return address;
  }

  // Returns the kernel's symbol in a cubin, which is usually the captured symbol. After `make rebuild` the two can
  // differ, because nvcc and NVRTC mangle a few types differently. In that case, returns the symbol that shares the
  // longest prefix with the captured symbol.
  static std::string find_kernel_symbol(const std::string& image) {
    const std::string prefix = ".nv.info.";  // Each kernel has a section named prefix + symbol.
    if (image.find(prefix + kSymbol + '\0') != std::string::npos) return kSymbol;
    std::string best = kSymbol;
    ptrdiff_t longest = 0;
    for (size_t at = image.find(prefix); at != std::string::npos; at = image.find(prefix, at + prefix.size())) {
      const std::string name = image.c_str() + at + prefix.size();
      const ptrdiff_t shared = std::mismatch(name.begin(), name.end(), kSymbol).first - name.begin();
      if (shared > longest) {
        longest = shared;
        best = name;
      }
    }
    return best;
  }

  const Library cuda_{"libcuda.so.1"};
  void* module_ = nullptr;
  void* function_ = nullptr;
};

class Npu : public Device {
 public:
  explicit Npu(int index) {
    acl_.call("aclInit", nullptr);
    acl_.call("aclrtSetDevice", index);
    acl_.call("aclrtCreateStream", &stream);
  }

  void synchronize() override { acl_.call("aclrtSynchronizeStream", stream); }

  void copy(const Region& region, Direction direction, char* to, const char* from, size_t size) override {
    if (region.memory == Memory::host) return Device::copy(region, direction, to, from, size);
    acl_.call("aclrtMemcpy", to, size, from, size, direction == Direction::to_device ? kHostToDevice : kDeviceToHost);
  }

 private:
  // These constants mirror those of acl_rt.h.
  static constexpr int kHostToDevice = 1, kDeviceToHost = 2;
  static constexpr int kHugePagesFirst = 0;

  char* allocate(Memory memory, size_t size) override {
    if (memory == Memory::host) return Device::allocate(memory, size);
    char* address;
    acl_.call("aclrtMalloc", &address, size, kHugePagesFirst);
    return address;
  }

  const Library acl_{"libascendcl.so"};
};
