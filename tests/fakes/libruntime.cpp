// A stand-in libruntime. No current header of it is published, so its prototypes are this project's own.
// A launch logs its arguments and the device memory that they point to, and then adds 1 to that memory's first byte.
#include "npu.h"

namespace {

struct Binary {
  uint32_t magic, version;
  const char* data;
  uint64_t length;
};
std::map<const void*, std::pair<Binary, std::string>> kernels;

std::string hex(const void* data, size_t size) {
  std::string text(2 * size + 1, 0);
  for (size_t i = 0; i < size; ++i) std::snprintf(&text[2 * i], 3, "%02x", static_cast<const unsigned char*>(data)[i]);
  return '"' + text.substr(0, 2 * size) + '"';
}

}  // namespace

extern "C" {

int rtSetDevice(int32_t device) { return set_device("rtSetDevice", device); }
int rtStreamCreate(void** stream, int32_t) {
  return *stream = reinterpret_cast<void*>(0x7000), enter("rtStreamCreate");
}
int rtStreamSynchronize(void*) { return enter("rtStreamSynchronize"); }
int rtMalloc(void** address, uint64_t size, uint32_t type, uint16_t) {
  return type == 2 ? allocate("rtMalloc", address, size) : kBadParameter;
}
int rtFree(void* address) { return release("rtFree", address); }
int rtMemcpy(void* to, uint64_t room, const void* from, uint64_t size, int kind) {
  return copy("rtMemcpy", to, room, from, size, kind == 1, kind == 2);
}
int rtGetC2cCtrlAddr(uint64_t* address, uint32_t* length) {
  return *address = 0xff75, *length = 8, enter("rtGetC2cCtrlAddr");
}
int rtDevBinaryRegister(const Binary* binary, void** handle) {
  return *handle = new Binary(*binary), binary->version ? kBadParameter : enter("rtDevBinaryRegister");
}
int rtFunctionRegister(void* handle, const void* stub, const char*, const char* name, uint32_t mode) {
  const bool fresh = kernels.emplace(stub, std::pair(*static_cast<Binary*>(handle), name)).second;
  return fresh && !mode ? enter("rtFunctionRegister") : kBadParameter;
}
int rtKernelLaunch(const void* stub, uint32_t blocks, void* arguments, uint32_t size, void* l2, void* stream) {
  if (!kernels.count(stub) || !blocks || blocks > 65535 || l2 || !stream) return kBadParameter;
  const auto& [binary, name] = kernels[stub];  // Its bytes are read only now, so they must have been kept.
  std::string memory;
  for (size_t offset = 0; offset + 8 <= size; offset += 8) {
    char* address;
    std::memcpy(&address, static_cast<char*>(arguments) + offset, 8);
    if (const auto found = allocations.find(reinterpret_cast<uintptr_t>(address)); found != allocations.end()) {
      memory += (memory.empty() ? "\"" : ",\"") + std::to_string(offset) + "\":" + hex(address, found->second);
      ++*address;
    }
  }
  return enter("rtKernelLaunch", ",\"name\":\"" + name + "\",\"magic\":" + std::to_string(binary.magic) +
                                     ",\"binary\":" + hex(binary.data, binary.length) +
                                     ",\"blocks\":" + std::to_string(blocks) +
                                     ",\"arguments\":" + hex(arguments, size) + ",\"memory\":{" + memory + "}");
}

}  // extern "C"
