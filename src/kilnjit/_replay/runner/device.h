// The host, a GPU and an NPU. Their runtimes are opened by name, so that building this needs no toolkit.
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
    return address ? address : (fail(dlerror()), nullptr);
  }
  template <class... Arguments>
  int status(const char* name, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...);
  }
  template <class... Arguments>
  void operator()(const char* name, Arguments... arguments) const {
    if (const int error = status(name, arguments...)) fail(name + (" gave error " + std::to_string(error)));
  }

 private:
  void* handle_;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual void load() { thunk_ = *static_cast<decltype(thunk_)*>(Library(kBinary).find(kSymbol)); }
  virtual void call(void** arguments, void* result) { thunk_(arguments, result); }
  virtual void synchronize() {}
  virtual void copy_in(const Region&, char* to, const char* from, size_t size) { std::memcpy(to, from, size); }
  virtual void copy_out(const Region&, char* to, const char* from, size_t size) { std::memcpy(to, from, size); }

  // A region ends where its allocation does, so that a sanitizer sees the first byte past it.
  virtual char* place(const Region& region) {
    return allocate(region.memory, std::max<size_t>(region.remainder + region.size, 1)) + region.remainder;
  }

  void* stream = nullptr;

 protected:
  virtual char* allocate(Memory, size_t size) {
    void* address;
    if (posix_memalign(&address, 256, size)) fail("there is not enough memory");
    return kept_.emplace_back(static_cast<char*>(address));
  }

 private:
  void (*thunk_)(void** arguments, void* result) = nullptr;
  static inline std::vector<char*>& kept_ = *new std::vector<char*>;  // So that a sanitizer reports no leak.
};

class Gpu : public Device {
 public:
  explicit Gpu(int index) {
    void* context;
    cuda_("cuInit", 0);
    cuda_("cuDevicePrimaryCtxRetain", &context, index);
    cuda_("cuCtxPushCurrent_v2", context);
  }

  void load() override {
    if (!kIsKernel) return Device::load();
    std::ifstream file(kBinary, std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    if (image.empty()) fail(std::string(kBinary) + " is missing");
    cuda_("cuModuleLoadData", &module_, image.data());
    cuda_("cuModuleGetFunction", &function_, module_, kernel_in(image).c_str());
  }

  void call(void** arguments, void* result) override {
    if (!kIsKernel) return Device::call(arguments, result);
    const auto& [grid, block, shared_bytes, cluster, cooperative, pdl] = kLaunch;
    std::vector<Attribute> attributes;
    if (cluster[0]) attributes.push_back({kClusterDimension, {cluster[0], cluster[1], cluster[2]}});
    if (cooperative) attributes.push_back({kCooperative, {1}});
    if (pdl) attributes.push_back({kProgrammaticSerialization, {1}});
    if (shared_bytes) cuda_("cuFuncSetAttribute", function_, kMaxDynamicSharedBytes, shared_bytes);
    if (kNeedsLargeClusters) cuda_("cuFuncSetAttribute", function_, kNonPortableClusterSize, 1);
    const Config config{{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]},          shared_bytes, stream,
                        attributes.data(),           static_cast<unsigned>(attributes.size())};
    if (grid[0] && grid[1] && grid[2]) cuda_("cuLaunchKernelEx", &config, function_, arguments, nullptr);
  }

  void encode(void* to, const TensorMap& map, char* address) {
    const unsigned steps[] = {1, 1, 1, 1, 1};
    uint64_t strides[5] = {};
    std::copy(map.strides.begin(), map.strides.end(), strides);
    cuda_("cuTensorMapEncodeTiled", to, map.type, static_cast<unsigned>(map.shape.size()), address, map.shape.data(),
          strides, map.box.data(), steps, 0, map.swizzle, map.l2_promotion, map.oob_fill);
    kilnjit::clear_unsafe_bit(to, map.type, static_cast<int>(map.shape.size()), map.shape.data(), strides);
  }

  void synchronize() override { cuda_("cuCtxSynchronize"); }
  void copy_in(const Region& region, char* to, const char* from, size_t size) override {
    region.memory == Memory::host ? Device::copy_in(region, to, from, size) : cuda_("cuMemcpyHtoD_v2", to, from, size);
  }
  void copy_out(const Region& region, char* to, const char* from, size_t size) override {
    region.memory == Memory::host ? Device::copy_out(region, to, from, size) : cuda_("cuMemcpyDtoH_v2", to, from, size);
  }

  char* place(const Region& region) override {
    char* address;
    size_t size;
    if (!*region.symbol) return Device::place(region);
    cuda_("cuModuleGetGlobal_v2", &address, &size, module_, region.symbol);
    return size == region.size ? address : (fail(std::string(region.symbol) + " has changed its size"), nullptr);
  }

 private:
  // From cuda.h.
  static constexpr int kCooperative = 2, kClusterDimension = 4, kProgrammaticSerialization = 6;
  static constexpr int kMaxDynamicSharedBytes = 8, kNonPortableClusterSize = 14, kDeviceMap = 2, kAttachGlobal = 1;
  struct Attribute {
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    const Attribute* attributes;
    unsigned count;
  };

  char* allocate(Memory memory, size_t size) override {
    char* address = nullptr;
    if (memory == Memory::host) cuda_("cuMemHostAlloc", &address, size, kDeviceMap);
    if (memory == Memory::managed) cuda_("cuMemAllocManaged", &address, size, kAttachGlobal);
    if (memory == Memory::cuda) cuda_("cuMemAlloc_v2", &address, size);
    return address;
  }

  // `make rebuild` uses nvcc, which mangles a few types otherwise than NVRTC. The nearest name is the kernel.
  static std::string kernel_in(const std::string& image) {
    const std::string prefix = ".nv.info.";
    const bool unchanged = image.find(prefix + kSymbol + '\0') != std::string::npos;
    std::string best = kSymbol;
    ptrdiff_t longest = 0;
    for (size_t at = 0; !unchanged && (at = image.find(prefix, at)) != std::string::npos;) {
      const std::string name = image.c_str() + (at += prefix.size());
      const ptrdiff_t common = std::mismatch(name.begin(), name.end(), kSymbol).first - name.begin();
      if (common > longest) longest = common, best = name;
    }
    return best;
  }

  const Library cuda_{"libcuda.so.1"};
  void *module_ = nullptr, *function_ = nullptr;
};

class Npu : public Device {
 public:
  explicit Npu(int index) {
    acl_("aclInit", nullptr);
    acl_("aclrtSetDevice", index);
    acl_("aclrtCreateStream", &stream);
  }
  void synchronize() override { acl_("aclrtSynchronizeStream", stream); }
  void copy_in(const Region& region, char* to, const char* from, size_t size) override {
    region.memory == Memory::host ? Device::copy_in(region, to, from, size)
                                  : acl_("aclrtMemcpy", to, size, from, size, 1);
  }
  void copy_out(const Region& region, char* to, const char* from, size_t size) override {
    region.memory == Memory::host ? Device::copy_out(region, to, from, size)
                                  : acl_("aclrtMemcpy", to, size, from, size, 2);
  }

 private:
  char* allocate(Memory memory, size_t size) override {
    char* address;
    if (memory == Memory::host) return Device::allocate(memory, size);
    return acl_("aclrtMalloc", &address, size, 0), address;
  }

  const Library acl_{"libascendcl.so"};
};
