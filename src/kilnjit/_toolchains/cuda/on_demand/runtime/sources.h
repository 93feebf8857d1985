// Holds back the registration of each source's kernels and variables, until there is code for them.
//
// The CUDA runtime never learns of a kernel that has no code. So a call that is not intercepted fails with an error.
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop
#include <dlfcn.h>
#include <fatbinary_section.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "server.h"

#pragma weak dladdr  // Before glibc 2.34, it is in a library that the program may not link.

// The functions with which NVIDIA's generated code registers a fatbin.
#pragma GCC visibility push(default)
extern "C" {
void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFatBinaryEnd(void** handle);
void __cudaUnregisterFatBinary(void** handle);
void __cudaRegisterFunction(void** handle, const char* address, char* name, const char* symbol, int thread_limit,
                            uint3*, uint3*, dim3*, dim3*, int*);
void __cudaRegisterVar(void** handle, char* address, char* name, const char* symbol, int is_extern, size_t size,
                       int is_constant, int is_global);
}
#pragma GCC visibility pop

namespace kilnjit::on_demand_1 {

// The start of a source's device text. _model/formats/device_text.py defines the format.
struct DeviceText {
  char magic[8];
  uint64_t size;
};

// In place of device text, a source may have all of its code, which was compiled in several parts.
struct ModuleTable {
  char magic[8];  // "kjparts"
  uint64_t count;
  struct {
    const char* symbols;
    const char* code;
  } modules[];
};

struct Source;

// A kernel or a device variable, with the arguments of its registration.
struct Entity {
  Source* source;
  const char* address;  // Host code refers to the entity by this address.
  const char* symbol;
  bool is_variable;
  size_t size;
  int is_constant;
  std::atomic<bool> is_registered;
};

struct Module {
  std::string own_code;
  __fatBinC_Wrapper_t wrapper;
  void** handle;
};

struct Source {
  const void* data;  // A DeviceText or a ModuleTable.
  // This is `register_module` of the source's own binary. Another binary may be linked to another CUDA runtime.
  void (*register_module)(Source& source, Module& module, const char* code, std::string_view symbols);
  std::deque<Entity> entities;
  std::mutex mutex;
  std::deque<Module> modules;
};

// The entities of every source that has device text, by their addresses.
struct Registry {
  static constexpr const char* name = "registry";
  std::mutex mutex;
  std::unordered_map<const void*, Entity*> entities;
};

inline Registry& registry() { return process_wide<Registry>(); }

inline bool has_all_code(const Source& source) {
  return std::strcmp(static_cast<const ModuleTable*>(source.data)->magic, "kjparts") == 0;
}

inline std::unordered_set<std::string_view> lines_of(std::string_view text) {
  std::unordered_set<std::string_view> lines;
  for (size_t start = 0; start < text.size();) {
    const std::string_view line = text.substr(start, text.find('\n', start) - start);
    lines.insert(line);
    start += line.size() + 1;
  }
  return lines;
}

// Register a fatbin, as the home of each of `symbols` that has none yet.
inline void register_module(Source& source, Module& module, const char* code, std::string_view symbols) {
  module.wrapper = {FATBINC_MAGIC, FATBINC_VERSION, reinterpret_cast<const unsigned long long*>(code), nullptr};
  module.handle = __cudaRegisterFatBinary(&module.wrapper);
  const auto listed = lines_of(symbols);
  std::vector<Entity*> registered;
  for (Entity& entity : source.entities) {
    if (entity.is_registered || listed.count(entity.symbol) == 0) continue;
    char* const name = const_cast<char*>(entity.symbol);
    if (entity.is_variable) {
      __cudaRegisterVar(module.handle, const_cast<char*>(entity.address), name, name, 0, entity.size,
                        entity.is_constant, 0);
    } else {
      __cudaRegisterFunction(module.handle, entity.address, name, name, -1, nullptr, nullptr, nullptr, nullptr,
                             nullptr);
    }
    registered.push_back(&entity);
  }
  __cudaRegisterFatBinaryEnd(module.handle);
  for (Entity* entity : registered) entity->is_registered = true;
}

inline Source* begin_source(const void* data) {
  Source* const source = new Source();
  source->data = data;
  source->register_module = register_module;
  return source;
}

inline Entity& add_entity(Source& source, const char* address, const char* symbol) {
  Entity& entity = source.entities.emplace_back();
  entity.source = &source;
  entity.address = address;
  entity.symbol = symbol;
  return entity;
}

inline void end_source(Source& source) {
  if (has_all_code(source)) {
    const auto* const table = static_cast<const ModuleTable*>(source.data);
    for (uint64_t index = 0; index < table->count; ++index)
      register_module(source, source.modules.emplace_back(), table->modules[index].code, table->modules[index].symbols);
    return;
  }
  const std::lock_guard lock(registry().mutex);
  for (Entity& entity : source.entities) {
    // Several sources may instantiate one template, and share its address. The first of them supplies the code.
    const bool is_first = registry().entities.emplace(entity.address, &entity).second;
    if (!is_first) entity.is_registered = true;
  }
}

// The source's memory is kept, because this also runs at exit, when other threads may still use the source.
inline void remove_source(Source& source) {
  if (!has_all_code(source)) {
    const std::lock_guard lock(registry().mutex);
    for (Entity& entity : source.entities) {
      const auto found = registry().entities.find(entity.address);
      if (found != registry().entities.end() && found->second == &entity) registry().entities.erase(found);
    }
  }
  const std::lock_guard lock(source.mutex);
  for (const Module& module : source.modules) __cudaUnregisterFatBinary(module.handle);
}

// Return the compute capabilities of the visible GPUs, such as "90 80 ". A kernel is registered once, for all of them.
inline std::string visible_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return "";
  std::string devices;
  for (int device = 0; device < count; ++device) {
    int major = 0;
    int minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    devices += std::to_string(major * 10 + minor) + " ";
  }
  return devices;
}

inline std::string library_of(const Source& source) {
  Dl_info info = {};
  return dladdr && dladdr(source.data, &info) && info.dli_fname ? info.dli_fname : "this program";
}

inline void load(Entity& entity) {
  const std::string devices = visible_devices();
  if (devices.empty()) return;  // The intercepted call will report that there is no GPU.
  Source& source = *entity.source;
  const auto* const text = static_cast<const DeviceText*>(source.data);
  Reply reply = ask(library_of(source), entity.symbol, devices, {text->magic, text->size});
  const std::lock_guard lock(source.mutex);
  if (entity.is_registered) return;  // Another thread was quicker.
  Module& module = source.modules.emplace_back();
  module.own_code = std::move(reply.code);  // The runtime reads the code later, at each device's first use.
  source.register_module(source, module, module.own_code.data(), reply.symbols);
}

// If `address` is a kernel or a variable that has no code yet, get its code and register it. Throw if that fails.
inline void prepare(const void* address) {
  Entity* entity = nullptr;
  {
    const std::lock_guard lock(registry().mutex);
    const auto found = registry().entities.find(address);
    if (found != registry().entities.end()) entity = found->second;
  }
  if (entity && !entity->is_registered) load(*entity);
}

}  // namespace kilnjit::on_demand_1
