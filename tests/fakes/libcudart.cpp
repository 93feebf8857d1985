// A stand-in CUDA runtime. It runs nothing: it keeps registrations as NVIDIA's does, and logs the code that serves each call.
// It is compiled against the real headers, so its prototypes and constants are NVIDIA's.
//
// STAND_IN_DEVICES lists the devices' compute capabilities, such as "90,80". STAND_IN_RUNTIME_LOG names a folder. Each
// use of a kernel or a variable adds a line to `calls` there, which names a file with the cubin or the PTX that it got.
#include <cuda_runtime_api.h>
#include <elf.h>
#include <fatbinary_section.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace {

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t size;
};

struct ImageHeader {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t size;
  uint32_t compressed_size, unused[2], target;
};

constexpr uint32_t kFatbinMagic = 0xBA55ED50;
constexpr uint16_t kPtx = 1, kCubin = 2;

struct Module {
  const __fatBinC_Wrapper_t* wrapper;  // As in the real runtime, the code is read at each use, and not at registration.
  int number;
  bool is_complete = false;
};

struct Entity {
  Module* module;
  std::string symbol;
  bool is_variable;
};

struct State {
  std::mutex mutex;
  std::map<const void*, Entity> entities;
  int module_count = 0;
};

State& state() {
  static State* const instance = new State;  // Libraries register before main, and unregister after it.
  return *instance;
}

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t failure(cudaError_t error) { return last_error = error; }

std::vector<unsigned> capabilities() {
  std::vector<unsigned> found;
  for (char* text = std::getenv("STAND_IN_DEVICES"); text && *text; text += *text == ',')
    found.push_back(std::strtoul(text, &text, 10));
  return found;
}

// Return the image that the driver would choose: the latest cubin of the device's family, or else the latest PTX.
const ImageHeader* image_for(const Module& module, unsigned device) {
  const auto* const fatbin = reinterpret_cast<const FatbinHeader*>(module.wrapper->data);
  if (module.wrapper->magic != FATBINC_MAGIC || fatbin->magic != kFatbinMagic) return nullptr;
  const char* const start = reinterpret_cast<const char*>(fatbin) + fatbin->header_size;
  const ImageHeader* best = nullptr;
  for (const char* at = start; at < start + fatbin->size;) {
    const auto* const image = reinterpret_cast<const ImageHeader*>(at);
    const bool is_readable = image->kind == kPtx || (image->kind == kCubin && image->target / 10 == device / 10);
    const bool is_better = !best || std::pair(image->kind, image->target) > std::pair(best->kind, best->target);
    if (is_readable && image->target <= device && is_better) best = image;
    at += image->header_size + image->size;
  }
  return best;
}

bool cubin_defines(const char* cubin, const std::string& name) {
  const auto* const header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  const auto* const sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  for (const Elf64_Shdr* table = sections; table < sections + header->e_shnum; ++table) {
    if (table->sh_type != SHT_SYMTAB) continue;
    const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(cubin + table->sh_offset);
    const char* const names = cubin + sections[table->sh_link].sh_offset;
    for (const Elf64_Sym* symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; ++symbol)
      if (symbol->st_shndx != SHN_UNDEF && name == names + symbol->st_name) return true;
  }
  return false;
}

bool ptx_defines(std::string_view ptx, const Entity& entity) {
  return ptx.find(entity.is_variable ? " " + entity.symbol : ".entry " + entity.symbol + "(") != ptx.npos;
}

void write_file(const std::string& name, const char* mode, std::string_view content) {
  const char* const folder = std::getenv("STAND_IN_RUNTIME_LOG");
  if (FILE* const file = folder ? std::fopen((folder + ("/" + name)).c_str(), mode) : nullptr) {
    std::fwrite(content.data(), 1, content.size(), file);
    std::fclose(file);
  }
}

cudaError_t use(const char* call, const void* address, bool is_variable) {
  const std::vector<unsigned> devices = capabilities();
  if (devices.empty()) return failure(cudaErrorNoDevice);
  const std::lock_guard lock(state().mutex);
  const auto found = state().entities.find(address);
  if (found == state().entities.end() || found->second.is_variable != is_variable || !found->second.module->is_complete)
    return failure(is_variable ? cudaErrorInvalidSymbol : cudaErrorInvalidDeviceFunction);
  const Entity& entity = found->second;
  const ImageHeader* const image = image_for(*entity.module, devices.at(current_device));
  if (!image) return failure(cudaErrorNoKernelImageForDevice);
  if (image->compressed_size) {
    std::fputs("The stand-in runtime cannot read compressed code. Give nvcc --no-compress.\n", stderr);
    return failure(cudaErrorInvalidKernelImage);
  }
  const std::string_view code(reinterpret_cast<const char*>(image) + image->header_size, image->size);
  if (!(image->kind == kPtx ? ptx_defines(code, entity) : cubin_defines(code.data(), entity.symbol)))
    return failure(cudaErrorSymbolNotFound);
  const std::string module = std::to_string(getpid()) + "-" + std::to_string(entity.module->number);
  const std::string target = (image->kind == kPtx ? "compute_" : "sm_") + std::to_string(image->target);
  write_file(module + "." + target, "wb", code);
  write_file("calls", "a", call + (" " + entity.symbol) + " " + module + " " + target + "\n");
  return cudaSuccess;
}

cudaError_t get_kernel(const char* call, cudaKernel_t* handle, const void* kernel) {
  const cudaError_t error = use(call, kernel, false);
  *handle = error ? nullptr : static_cast<cudaKernel_t>(const_cast<void*>(kernel));
  return error;
}

cudaError_t use_node(const char* call, const cudaGraphNodeParams* node) {
  return node->type == cudaGraphNodeTypeKernel ? use(call, node->kernel.func, false) : cudaSuccess;
}

void add(void** module, const void* address, const char* symbol, bool is_variable) {
  const std::lock_guard lock(state().mutex);
  state().entities.emplace(address, Entity{reinterpret_cast<Module*>(module), symbol, is_variable});
}

}  // namespace

#define KERNEL(name, ...) \
  cudaError_t name(__VA_ARGS__) { return use(#name, kernel, false); }
#define VARIABLE(name, ...) \
  cudaError_t name(__VA_ARGS__) { return use(#name, variable, true); }
#define KERNEL_NODE(name, ...) \
  cudaError_t name(__VA_ARGS__, const cudaKernelNodeParams* node) { return use(#name, node->func, false); }
#define ANY_NODE(name, ...) \
  cudaError_t name(__VA_ARGS__, cudaGraphNodeParams* node) { return use_node(#name, node); }
#define NO_EFFECT(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
// With a default stream per thread, the header adds a suffix to a function's name.
#define BOTH(KIND, name, suffix, ...) KIND(name, __VA_ARGS__) KIND(name##suffix, __VA_ARGS__)

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  const std::lock_guard lock(state().mutex);
  return reinterpret_cast<void**>(new Module{static_cast<__fatBinC_Wrapper_t*>(wrapper), state().module_count++});
}

void __cudaRegisterFunction(void** module, const char* address, char*, const char* symbol, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {
  add(module, address, symbol, false);
}

void __cudaRegisterVar(void** module, char* address, char*, const char* symbol, int, size_t, int, int) {
  add(module, address, symbol, true);
}

void __cudaRegisterManagedVar(void**, void** pointer, char*, const char*, int, size_t size, int, int) {
  *pointer = std::calloc(1, size);
}

void __cudaRegisterFatBinaryEnd(void** module) {
  const std::lock_guard lock(state().mutex);
  reinterpret_cast<Module*>(module)->is_complete = true;
}

void __cudaUnregisterFatBinary(void** module) {
  const std::lock_guard lock(state().mutex);
  auto& entities = state().entities;
  for (auto at = entities.begin(); at != entities.end();)
    at = at->second.module == reinterpret_cast<Module*>(module) ? entities.erase(at) : std::next(at);
  delete reinterpret_cast<Module*>(module);
}

char __cudaInitModule(void**) { return 1; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = capabilities().size();
  return *count ? cudaSuccess : failure(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  if (static_cast<size_t>(device) >= capabilities().size()) return failure(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  const unsigned capability = capabilities().at(device);
  if (name != cudaDevAttrComputeCapabilityMajor && name != cudaDevAttrComputeCapabilityMinor)
    return failure(cudaErrorInvalidValue);
  *value = name == cudaDevAttrComputeCapabilityMajor ? capability / 10 : capability % 10;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  *address = std::calloc(1, size);
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* kernel) { return get_kernel(__func__, handle, kernel); }

cudaError_t cudaGetKernel(cudaKernel_t* handle, const void* kernel) { return get_kernel(__func__, handle, kernel); }

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return 0; }

// clang-format off
NO_EFFECT(__cudaPopCallConfiguration, dim3*, dim3*, size_t*, void*)
NO_EFFECT(cudaDeviceSynchronize)
NO_EFFECT(cudaStreamCreate, cudaStream_t*)
BOTH(NO_EFFECT, cudaMemcpy, _ptds, void*, const void*, size_t, cudaMemcpyKind)
BOTH(NO_EFFECT, cudaStreamBeginCapture, _ptsz, cudaStream_t, cudaStreamCaptureMode)
BOTH(NO_EFFECT, cudaStreamEndCapture, _ptsz, cudaStream_t, cudaGraph_t*)
BOTH(NO_EFFECT, cudaGraphLaunch, _ptsz, cudaGraphExec_t, cudaStream_t)
NO_EFFECT(cudaGraphCreate, cudaGraph_t*, unsigned)
NO_EFFECT(cudaGraphInstantiate, cudaGraphExec_t*, cudaGraph_t, unsigned long long)
NO_EFFECT(cudaGraphAddMemcpyNode1D, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t, void*, const void*,
          size_t, cudaMemcpyKind)

BOTH(KERNEL, __cudaLaunchKernel, _ptsz, cudaKernel_t kernel, dim3, dim3, void**, size_t, cudaStream_t)
BOTH(KERNEL, cudaLaunchKernel, _ptsz, const void* kernel, dim3, dim3, void**, size_t, cudaStream_t)
BOTH(KERNEL, cudaLaunchCooperativeKernel, _ptsz, const void* kernel, dim3, dim3, void**, size_t, cudaStream_t)
BOTH(KERNEL, cudaLaunchKernelExC, _ptsz, const cudaLaunchConfig_t*, const void* kernel, void**)
KERNEL(cudaGetFuncBySymbol, cudaFunction_t*, const void* kernel)
KERNEL(cudaFuncGetName, const char**, const void* kernel)
KERNEL(cudaFuncGetParamCount, const void* kernel, size_t*)
KERNEL(cudaFuncGetParamInfo, const void* kernel, size_t, size_t*, size_t*)
KERNEL(cudaFuncGetAttributes, cudaFuncAttributes*, const void* kernel)
KERNEL(cudaFuncSetAttribute, const void* kernel, cudaFuncAttribute, int)
KERNEL(cudaFuncSetCacheConfig, const void* kernel, cudaFuncCache)
KERNEL(cudaFuncSetSharedMemConfig, const void* kernel, cudaSharedMemConfig)
KERNEL(cudaOccupancyAvailableDynamicSMemPerBlock, size_t*, const void* kernel, int, int)
KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int*, const void* kernel, int, size_t)
KERNEL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int*, const void* kernel, int, size_t, unsigned)
KERNEL(cudaOccupancyMaxActiveClusters, int*, const void* kernel, const cudaLaunchConfig_t*)
KERNEL(cudaOccupancyMaxPotentialClusterSize, int*, const void* kernel, const cudaLaunchConfig_t*)

KERNEL_NODE(cudaGraphAddKernelNode, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t)
KERNEL_NODE(cudaGraphKernelNodeSetParams, cudaGraphNode_t)
KERNEL_NODE(cudaGraphExecKernelNodeSetParams, cudaGraphExec_t, cudaGraphNode_t)
ANY_NODE(cudaGraphNodeSetParams, cudaGraphNode_t)
ANY_NODE(cudaGraphExecNodeSetParams, cudaGraphExec_t, cudaGraphNode_t)
#if CUDART_VERSION < 13000
ANY_NODE(cudaGraphAddNode, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t)
ANY_NODE(cudaGraphAddNode_v2, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, const cudaGraphEdgeData*, size_t)
cudaError_t cudaLaunchCooperativeKernelMultiDevice(cudaLaunchParams* launches, unsigned, unsigned) {
  return use(__func__, launches->func, false);
}
#else
ANY_NODE(cudaGraphAddNode, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, const cudaGraphEdgeData*, size_t)
#endif

VARIABLE(cudaGetSymbolAddress, void**, const void* variable)
VARIABLE(cudaGetSymbolSize, size_t*, const void* variable)
BOTH(VARIABLE, cudaMemcpyToSymbol, _ptds, const void* variable, const void*, size_t, size_t, cudaMemcpyKind)
BOTH(VARIABLE, cudaMemcpyFromSymbol, _ptds, void*, const void* variable, size_t, size_t, cudaMemcpyKind)
BOTH(VARIABLE, cudaMemcpyToSymbolAsync, _ptsz, const void* variable, const void*, size_t, size_t, cudaMemcpyKind,
     cudaStream_t)
BOTH(VARIABLE, cudaMemcpyFromSymbolAsync, _ptsz, void*, const void* variable, size_t, size_t, cudaMemcpyKind,
     cudaStream_t)
VARIABLE(cudaGraphAddMemcpyNodeToSymbol, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t,
         const void* variable, const void*, size_t, size_t, cudaMemcpyKind)
VARIABLE(cudaGraphAddMemcpyNodeFromSymbol, cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t, void*,
         const void* variable, size_t, size_t, cudaMemcpyKind)
VARIABLE(cudaGraphMemcpyNodeSetParamsToSymbol, cudaGraphNode_t, const void* variable, const void*, size_t, size_t,
         cudaMemcpyKind)
VARIABLE(cudaGraphMemcpyNodeSetParamsFromSymbol, cudaGraphNode_t, void*, const void* variable, size_t, size_t,
         cudaMemcpyKind)
VARIABLE(cudaGraphExecMemcpyNodeSetParamsToSymbol, cudaGraphExec_t, cudaGraphNode_t, const void* variable, const void*,
         size_t, size_t, cudaMemcpyKind)
VARIABLE(cudaGraphExecMemcpyNodeSetParamsFromSymbol, cudaGraphExec_t, cudaGraphNode_t, void*, const void* variable,
         size_t, size_t, cudaMemcpyKind)
// clang-format on

}  // extern "C"
