// Declares the parts of DLPack 1.x that the core reads. tests/call/test_abi.py compares them with dlpack.h.
#pragma once

#include <cstdint>

namespace kilnjit::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kExtDev = 12, kCudaManaged = 13 };
enum TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kFloat8E4m3fn = 10,
  kFloat8E4m3fnuz = 11,
  kFloat8E5m2 = 12,
  kFloat8E5m2fnuz = 13,
  kFloat8E8m0fnu = 14,
};

// Bits of VersionedTensor::flags.
constexpr uint64_t kReadOnly = 1;
constexpr uint64_t kIsCopied = 2;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }
};

// DLManagedTensorVersioned. The older DLManagedTensor is not declared: it starts with a Tensor, and is read as one.
struct VersionedTensor {
  uint32_t major, minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  uint32_t major, minor;
  ExchangeApi* previous;
  void* unused[3];
  int (*tensor_from_object)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace kilnjit::dlpack
