// A stand-in ACL. It is compiled against the real acl.h, so its prototypes and constants are the makers'.
// STAND_IN_SOC names its chip. Device 0 has 20 cube cores, and device 1 has 24.
#include <acl/acl.h>

#include "npu.h"

static bool initialised = false;

aclError aclInit(const char*) {
  if (const int status = enter("aclInit", "", false)) return status;
  return initialised ? ACL_ERROR_REPEAT_INITIALIZE : (initialised = true, ACL_SUCCESS);
}
const char* aclrtGetSocName() { return std::getenv("STAND_IN_SOC") ? std::getenv("STAND_IN_SOC") : "Ascend910B4"; }
aclError aclrtGetDeviceCount(uint32_t* count) { return *count = kDevices, ACL_SUCCESS; }
aclError aclGetDeviceCapability(uint32_t device, aclDeviceInfo what, int64_t* value) {
  if (device >= kDevices) return kBadDevice;
  if (what != ACL_DEVICE_INFO_AI_CORE_NUM && what != ACL_DEVICE_INFO_VECTOR_CORE_NUM) return kBadParameter;
  return *value = (20 + 4 * device) * (what == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 2 : 1), ACL_SUCCESS;
}
aclError aclrtSetDevice(int32_t device) { return initialised ? set_device("aclrtSetDevice", device) : kNoContext; }
aclError aclrtCreateStream(aclrtStream* stream) {
  return *stream = reinterpret_cast<aclrtStream>(0x7000 + current_device), enter("aclrtCreateStream");
}
aclError aclrtSynchronizeStream(aclrtStream) { return enter("aclrtSynchronizeStream"); }
aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy policy) {
  return policy == ACL_MEM_MALLOC_HUGE_FIRST ? allocate("aclrtMalloc", address, size) : kBadParameter;
}
aclError aclrtFree(void* address) { return release("aclrtFree", address); }
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind kind) {
  return copy("aclrtMemcpy", to, room, from, size, kind == ACL_MEMCPY_HOST_TO_DEVICE,
              kind == ACL_MEMCPY_DEVICE_TO_HOST);
}
