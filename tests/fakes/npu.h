// What the stand-ins for ACL and libruntime share. Device memory is host memory.
//
// They append a line of JSON for each call to the file STAND_IN_LOG, and STAND_IN_FAIL="rtMalloc 207001" makes that
// function return that status.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

constexpr int kDevices = 2, kBadParameter = 107000, kBadDevice = 107001, kNoContext = 107002;
thread_local int current_device = -1;
std::map<uintptr_t, size_t> allocations;

int enter(const std::string& call, const std::string& fields = "", bool needs_context = true) {
  if (FILE* log = std::getenv("STAND_IN_LOG") ? std::fopen(std::getenv("STAND_IN_LOG"), "a") : nullptr) {
    std::fprintf(log, "{\"call\":\"%s\",\"device\":%d%s}\n", call.c_str(), current_device, fields.c_str());
    std::fclose(log);
  }
  const std::string failing = std::getenv("STAND_IN_FAIL") ? std::getenv("STAND_IN_FAIL") : "";
  if (failing.rfind(call + " ", 0) == 0) return std::stoi(failing.substr(call.size()));
  return needs_context && current_device < 0 ? kNoContext : 0;
}

int set_device(const char* call, int device) {
  if (device < 0 || device >= kDevices) return kBadDevice;
  current_device = device;
  return enter(call);
}

int allocate(const char* call, void** address, size_t size) {
  if (const int status = enter(call, ",\"size\":" + std::to_string(size))) return status;
  if (!size || posix_memalign(address, 512, size)) return kBadParameter;
  std::memset(*address, 0xcd, size);
  allocations[reinterpret_cast<uintptr_t>(*address)] = size;
  return 0;
}

int release(const char* call, void* address) {
  if (const int status = enter(call)) return status;
  return allocations.erase(reinterpret_cast<uintptr_t>(address)) ? (std::free(address), 0) : kBadParameter;
}

bool on_device(const void* address, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  auto after = allocations.upper_bound(start);
  return after != allocations.begin() && (--after, start + size <= after->first + after->second);
}

int copy(const char* call, void* to, size_t room, const void* from, size_t size, bool in, bool out) {
  if (const int status = enter(call)) return status;
  if (size > room || in == out || on_device(to, size) != in || on_device(from, size) != out) return kBadParameter;
  return std::memcpy(to, from, size), 0;
}

}  // namespace
