// A stand-in CUDA driver. It runs nothing: it enforces the documented rules and records what it is given.
// It is compiled against the real cuda.h, so its prototypes and constants are NVIDIA's.
//
// There are two exceptions. A kernel named `touch` makes the one access that tests/sandbox/check/test_elimination.py describes,
// and one named `mark` writes a 1 to the float that its last parameter points to.
//
// STAND_IN_DEVICES lists the devices' compute capabilities, such as "90,90,80". STAND_IN_LOG names a file that gets
// the events too, for a test of another process. STAND_IN_MPS says that the devices are shared through MPS.
#include <cuda.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

struct CUctx_st {
  int device;
  bool is_active = false;
};
struct CUevent_st {
  size_t time;
};
struct CUuserObject_st {
  void* data;
  CUhostFn destroy;
};
struct CUmod_st {
  CUcontext context;
  std::string image;
  std::map<std::string, CUfunction> functions;
  std::map<std::string, std::string> variables;
};
struct CUfunc_st {
  CUmodule module;
  std::string name;
  std::map<unsigned, unsigned> parameter_sizes;
  int shared_limit = 48 << 10;
  bool large_clusters = false;
  unsigned required_cluster[3] = {};
};

namespace {

constexpr int kSharedOptIn = 227 << 10;
std::recursive_mutex mutex;
std::vector<int> capabilities;
CUctx_st primaries[8], green_context{0};
std::vector<CUuserObject> graph_objects;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::map<uintptr_t, size_t> pinned;
std::string events;
size_t threads_launched = 0;
bool initialised = false, recording = true, capturing = false, busy = false;
CUresult next_launch = CUDA_SUCCESS, fault = CUDA_SUCCESS;
constexpr size_t kGranule = 64 << 10;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

void record(const std::ostringstream& event) {
  std::lock_guard lock(mutex);
  if (recording) events += "{" + event.str() + "}\n";
  if (const char* path = std::getenv("STAND_IN_LOG")) std::ofstream(path, std::ios::app) << "{" + event.str() + "}\n";
}

template <class T>
std::string list(const T* items, size_t count) {
  std::string text = "[";
  for (size_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(items[i]);
  return text + "]";
}

struct Image {
  const char* base;
  const Elf64_Ehdr& header() const { return *reinterpret_cast<const Elf64_Ehdr*>(base); }
  const Elf64_Shdr* sections() const { return reinterpret_cast<const Elf64_Shdr*>(base + header().e_shoff); }
  const Elf64_Shdr* section(const std::string& name) const {
    for (int i = 0; i < header().e_shnum; ++i)
      if (name == base + sections()[header().e_shstrndx].sh_offset + sections()[i].sh_name) return sections() + i;
    return nullptr;
  }
  const Elf64_Sym* symbol(const std::string& name) const {
    const Elf64_Shdr* table = section(".symtab");
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(base + table->sh_offset);
    for (size_t i = 0; i < table->sh_size / sizeof *symbols; ++i)
      if (name == base + sections()[table->sh_link].sh_offset + symbols[i].st_name) return symbols + i;
    return nullptr;
  }
};

// The access goes through a pipe, so that a bad address is an error and not a signal. A negative value means a read.
void touch(void** parameters) {
  int* const array = *static_cast<int**>(parameters[*static_cast<int*>(parameters[3])]);
  int* const element = array + *static_cast<long*>(parameters[4]);
  const int value = *static_cast<int*>(parameters[5]);
  int ends[2];
  if (pipe(ends)) return;
  const bool is_fine = value < 0 ? write(ends[1], element, 4) == 4 : write(ends[1], &value, 4) == read(ends[0], element, 4);
  if (!is_fine) fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  close(ends[0]);
  close(ends[1]);
}

CUresult mapped(void* address) { return address == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

}  // namespace

extern "C" {

const char* stand_in_take_events() {
  static std::string taken;
  std::lock_guard lock(mutex);
  taken = std::move(events);
  events.clear();
  return taken.c_str();
}
int stand_in_initialised() { return initialised; }
int stand_in_context_depth() { return contexts.size(); }
void stand_in_record(int on) { recording = on; }
void stand_in_capture(int on) { capturing = on; }
void stand_in_keep_busy(int on) { busy = on; }
void stand_in_enter_green_context() { contexts.push_back(&green_context); }
void stand_in_destroy_graph() {
  for (CUuserObject object : std::exchange(graph_objects, {})) object->destroy(object->data);
}
void stand_in_pin(uintptr_t address, size_t size) { pinned[address] = size; }
void stand_in_fail_next_launch(int status) { next_launch = static_cast<CUresult>(status); }

CUresult cuInit(unsigned) {
  std::lock_guard lock(mutex);
  if (!initialised) {
    std::istringstream text(std::getenv("STAND_IN_DEVICES") ? std::getenv("STAND_IN_DEVICES") : "90");
    for (std::string item; std::getline(text, item, ',');) capabilities.push_back(std::stoi(item));
  }
  initialised = true;
  return capabilities.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) {
  const char* chosen = std::getenv("STAND_IN_DRIVER_VERSION");
  return *version = chosen ? std::atoi(chosen) : CUDA_VERSION, CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) { return *count = capabilities.size(), CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::strncpy(name, "Stand-in", size), CUDA_SUCCESS; }
// A device keeps its UUID if the list is reordered.
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  if (device < 0 || device >= static_cast<int>(capabilities.size())) return CUDA_ERROR_INVALID_DEVICE;
  const auto twins = std::count(capabilities.begin(), capabilities.begin() + device, capabilities[device]);
  return *uuid = {{static_cast<char>(capabilities[device]), static_cast<char>(twins)}}, CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : status == CUDA_ERROR_NO_DEVICE     ? "CUDA_ERROR_NO_DEVICE"
                                               : "CUDA_ERROR_OTHER";
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the stand-in says no", CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (device < 0 || device >= static_cast<int>(capabilities.size())) return CUDA_ERROR_INVALID_DEVICE;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = capabilities[device] / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = capabilities[device] % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = kSharedOptIn, CUDA_SUCCESS;
    case 133: return *value = std::getenv("STAND_IN_MPS") != nullptr, CUDA_SUCCESS;  // MPS_ENABLED, since CUDA 12.3.
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return *value = 1024, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = capabilities[device] == 90 ? 132 : 108; return CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (device < 0 || device >= static_cast<int>(capabilities.size())) return CUDA_ERROR_INVALID_DEVICE;
  primaries[device].device = device;
  primaries[device].is_active = true;
  return *context = primaries + device, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* is_active) {
  return *is_active = primaries[device].is_active, CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  return *context = current(), contexts.pop_back(), CUDA_SUCCESS;
}
CUresult cuCtxGetId(CUcontext, unsigned long long* id) {
  return current() ? (*id = current() == &green_context ? 200 : 100 + current()->device, CUDA_SUCCESS)
                   : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return current() ? (*device = current()->device, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxSynchronize() { return current() ? fault : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuStreamSynchronize(CUstream stream) {
  record(std::ostringstream() << R"("call":"synchronize","stream":)" << reinterpret_cast<uintptr_t>(stream));
  return cuCtxSynchronize();
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph* graph,
                                   const CUgraphNode**, size_t*) {
  *graph = capturing ? reinterpret_cast<CUgraph>(&graph_objects) : nullptr;
  return cuStreamIsCapturing(nullptr, status);
}
CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned, unsigned flags) {
  *object = new CUuserObject_st{data, destroy};
  return flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject object, unsigned, unsigned flags) {
  if (flags == CU_GRAPH_USER_OBJECT_MOVE) graph_objects.push_back(object);
  return CUDA_SUCCESS;
}
CUresult cuStreamGetCtx(CUstream, CUcontext* context) { return *context = current(), cuCtxSynchronize(); }
// The green context has a stream of its own, 0x6000, and as many multiprocessors as it was last given.
static unsigned green_sms = 16;
void stand_in_resize_green_context(unsigned sms) { green_sms = sms; }
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* context) {
  const bool is_green = stream ? stream == reinterpret_cast<CUstream>(0x6000) : current() == &green_context;
  return *context = is_green ? reinterpret_cast<CUgreenCtx>(&green_context) : nullptr, CUDA_SUCCESS;
}
CUresult cuGreenCtxGetDevResource(CUgreenCtx, CUdevResource* resource, CUdevResourceType type) {
  return resource->sm.smCount = green_sms, type == CU_DEV_RESOURCE_TYPE_SM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const char* start = static_cast<const char*>(data);
  if (std::strncmp(start, "\n.version", 9) == 0) return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
  const bool fat = std::memcmp(start, ELFMAG, SELFMAG) != 0;
  const char* end = start + (fat ? 16 + *reinterpret_cast<const uint64_t*>(start + 8) : SELFMAG);
  for (; (start = static_cast<const char*>(memmem(start, end - start, ELFMAG, SELFMAG))); ++start) {
    const Elf64_Ehdr& header = Image{start}.header();
    const int built_for = header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 & 255 : header.e_flags & 255;
    if (built_for != capabilities[current()->device]) continue;
    *module = new CUmod_st{current(), std::string(start, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)), {}, {}};
    record(std::ostringstream() << R"("call":"load","device":)" << current()->device << R"(,"sm":)" << built_for);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NO_BINARY_FOR_GPU;
}

// Parameter sizes come from the cubin's own EIATTR_KPARAM_INFO records, as they do in the real driver.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  std::lock_guard lock(mutex);
  const Elf64_Shdr* info = Image{module->image.data()}.section(std::string(".nv.info.") + name);
  if (!info) return CUDA_ERROR_NOT_FOUND;
  CUfunction& found = module->functions[name];
  if (!found) found = new CUfunc_st{module, name, {}};
  const auto* at = reinterpret_cast<const unsigned char*>(module->image.data() + info->sh_offset);
  for (const auto* end = at + info->sh_size; at < end; at += 4 + (at[0] == 4 ? at[2] | at[3] << 8 : 0)) {
    const auto* words = reinterpret_cast<const uint32_t*>(at + 4);
    if (at[1] == 0x3d) std::memcpy(found->required_cluster, words, sizeof found->required_cluster);
    if (at[1] == 0x17) found->parameter_sizes[words[1] & 0xffff] = words[2] >> 18;
  }
  return *function = found, CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char* name) {
  const Elf64_Sym* symbol = Image{module->image.data()}.symbol(name);
  if (!symbol) return CUDA_ERROR_NOT_FOUND;
  std::string& memory = module->variables[name];
  memory.resize(*size = symbol->st_size);
  return *address = reinterpret_cast<CUdeviceptr>(memory.data()), CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  if (!size || posix_memalign(reinterpret_cast<void**>(address), 256, size)) return CUDA_ERROR_INVALID_VALUE;
  return std::memset(reinterpret_cast<void*>(*address), 0xcd, size), cuCtxSynchronize();
}
CUresult cuMemFree(CUdeviceptr address) { return std::free(reinterpret_cast<void*>(address)), CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* address) { return std::free(address), CUDA_SUCCESS; }
CUresult cuMemHostAlloc(void** address, size_t size, unsigned flags) {
  return flags == CU_MEMHOSTALLOC_DEVICEMAP ? cuMemAlloc(reinterpret_cast<CUdeviceptr*>(address), size)
                                            : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned flags) {
  return flags == CU_MEM_ATTACH_GLOBAL ? cuMemAlloc(address, size) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange(CUdeviceptr*, size_t*, CUdeviceptr) { return CUDA_ERROR_NOT_FOUND; }
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *size = kGranule, CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  void* start = mmap(nullptr, size + kGranule, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = (reinterpret_cast<CUdeviceptr>(start) + kGranule - 1) / kGranule * kGranule;
  return mapped(start);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return munmap(reinterpret_cast<void*>(address), size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) {
  const bool is_valid = properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && size % kGranule == 0 &&
                        properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  *handle = memfd_create("device", 0);
  return is_valid && ftruncate(*handle, size) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return close(handle), CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  if (address % kGranule) return CUDA_ERROR_INVALID_VALUE;
  return mapped(mmap(reinterpret_cast<void*>(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0));
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return mapped(mmap(reinterpret_cast<void*>(address), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t) {
  const std::map<int, int> protections = {{CU_MEM_ACCESS_FLAGS_PROT_READ, PROT_READ},
                                          {CU_MEM_ACCESS_FLAGS_PROT_READWRITE, PROT_READ | PROT_WRITE}};
  if (access->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_ERROR_INVALID_VALUE;
  const int failed = mprotect(reinterpret_cast<void*>(address), size, protections.at(access->flags));
  return failed ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Its clock advances by one microsecond for each thread that is launched.
CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st, cuCtxSynchronize(); }
CUresult cuEventRecord(CUevent event, CUstream) { return event->time = threads_launched, CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return busy ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
#undef cuEventElapsedTime  // The first version, which every driver has.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return *milliseconds = (end->time - start->time) / 1000.0, CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return std::memcpy(to, reinterpret_cast<void*>(from), size), cuCtxSynchronize();
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return std::memcpy(reinterpret_cast<void*>(to), from, size), cuCtxSynchronize();
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream) {
  std::memset(reinterpret_cast<void*>(address), value, size);
  return CUDA_SUCCESS;
}
CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream) {
  std::fill_n(reinterpret_cast<unsigned*>(address), count, value);
  return CUDA_SUCCESS;
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream) {
  return cuMemcpyHtoD(to, reinterpret_cast<void*>(from), size);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream) {
  return cuMemcpyHtoD(to, from, size);
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = reinterpret_cast<CUstream>(0x5000);
  return flags == CU_STREAM_NON_BLOCKING ? cuCtxSynchronize() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return *value = function->shared_limit, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return *value = 512, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return *value = 0, CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: return *value = function->required_cluster[0], CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: return *value = function->required_cluster[1], CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: return *value = function->required_cluster[2], CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return *value = 128, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    return function->large_clusters = value, CUDA_SUCCESS;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kSharedOptIn)
    return CUDA_ERROR_INVALID_VALUE;
  return function->shared_limit = value, CUDA_SUCCESS;
}

// The device sees pinned memory at another address, as it may on real systems.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return *static_cast<int*>(value) = 0, CUDA_SUCCESS;
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  for (const auto& [start, size] : pinned)
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && pointer >= start && pointer < start + size)
      return *static_cast<CUdeviceptr*>(value) = pointer + (1ull << 50), CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  if (function->module->context != (current() == &green_context ? primaries : current()))
    return CUDA_ERROR_INVALID_HANDLE;
  const unsigned* required = function->required_cluster;
  if (required[0] * required[1] * required[2] > 8 && !function->large_clusters) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const unsigned block[] = {config->blockDimX, config->blockDimY, config->blockDimZ};
  if (!grid[0] || !grid[1] || !grid[2] || static_cast<int>(config->sharedMemBytes) > function->shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  if (block[0] * block[1] * block[2] > 512) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  if (const CUresult status = next_launch) return next_launch = CUDA_SUCCESS, status;
  if (function->name.rfind("_Z5touch", 0) == 0) touch(parameters);
  if (function->name.rfind("_Z4mark", 0) == 0) **static_cast<float**>(parameters[function->parameter_sizes.size() - 1]) = 1;
  threads_launched += size_t{grid[0]} * block[0];
  if (!recording) return CUDA_SUCCESS;

  std::ostringstream event;
  event << R"("call":"launch","name":")" << function->name << R"(","device":)" << current()->device << R"(,"grid":)"
        << list(grid, 3) << R"(,"block":)" << list(block, 3) << R"(,"smem":)" << config->sharedMemBytes
        << R"(,"stream":)" << reinterpret_cast<uintptr_t>(config->hStream);
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttributeValue& value = config->attrs[i].value;
    const unsigned cluster[] = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
    switch (config->attrs[i].id) {
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: event << R"(,"cooperative":)" << value.cooperative; break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        event << R"(,"pdl":)" << value.programmaticStreamSerializationAllowed;
        break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        if (cluster[0] * cluster[1] * cluster[2] > 8 && !function->large_clusters)
          return CUDA_ERROR_INVALID_CLUSTER_SIZE;
        event << R"(,"cluster":)" << list(cluster, 3);
        break;
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }
  event << R"(,"arguments":[)";
  for (const auto& [index, size] : function->parameter_sizes)
    event << (index ? "," : "") << list(static_cast<const unsigned char*>(parameters[index]), size);
  event << "]";
  record(event);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (reinterpret_cast<uintptr_t>(map) % 64 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE)
    return CUDA_ERROR_INVALID_VALUE;
  const std::map<int, const char*> types = {
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, "uint8"},      {CU_TENSOR_MAP_DATA_TYPE_UINT16, "uint16"},
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, "uint32"},    {CU_TENSOR_MAP_DATA_TYPE_INT32, "int32"},
      {CU_TENSOR_MAP_DATA_TYPE_UINT64, "uint64"},    {CU_TENSOR_MAP_DATA_TYPE_INT64, "int64"},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, "float16"},  {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, "float32"},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT64, "float64"},  {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, "bfloat16"},
      {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, "tfloat32"}};
  const std::map<int, int> swizzles = {{CU_TENSOR_MAP_SWIZZLE_NONE, 0},
                                       {CU_TENSOR_MAP_SWIZZLE_32B, 32},
                                       {CU_TENSOR_MAP_SWIZZLE_64B, 64},
                                       {CU_TENSOR_MAP_SWIZZLE_128B, 128}};
  const std::map<int, int> promotions = {{CU_TENSOR_MAP_L2_PROMOTION_NONE, 0},
                                         {CU_TENSOR_MAP_L2_PROMOTION_L2_64B, 64},
                                         {CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 128},
                                         {CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 256}};
  record(std::ostringstream() << R"("call":"tensor_map","type":")" << types.at(type) << R"(","address":)"
                              << reinterpret_cast<uintptr_t>(address) << R"(,"shape":)" << list(shape, rank)
                              << R"(,"strides":)" << list(strides, rank - 1) << R"(,"box":)" << list(box, rank)
                              << R"(,"steps":)" << list(steps, rank) << R"(,"swizzle":)" << swizzles.at(swizzle)
                              << R"(,"l2_promotion":)" << promotions.at(promotion) << R"(,"nan_fill":)"
                              << (fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA));
  for (size_t i = 0; i < sizeof *map; ++i) reinterpret_cast<unsigned char*>(map)[i] = i;
  reinterpret_cast<unsigned char*>(map)[85 / 8] |= 1 << 85 % 8;
  std::memcpy(map, &address, sizeof address);
  return CUDA_SUCCESS;
}

}  // extern "C"
