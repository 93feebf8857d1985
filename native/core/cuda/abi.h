// Declares the parts of the CUDA driver's ABI that the core uses. tests/call/test_abi.py compares them with cuda.h.
#pragma once

#include <cstdint>

namespace kilnjit::cuda {

using Result = int;

// CUfunction_attribute
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kNonPortableClusterSize = 14;

// CUlaunchAttributeID
constexpr int kCooperative = 2;
constexpr int kClusterDimension = 4;
constexpr int kProgrammaticSerialization = 6;

constexpr int kDevicePointer = 3;            // CUpointer_attribute
constexpr int kIsManaged = 8;                // CUpointer_attribute
constexpr int kNotReady = 600;               // CUresult
constexpr int kCaptureRelaxed = 2;           // CUstreamCaptureMode
constexpr int kCaptureNone = 0;              // CUstreamCaptureStatus
constexpr unsigned kEventDisableTiming = 2;  // CUevent_flags
constexpr unsigned kNoDestructorSync = 1;    // CUuserObject_flags
constexpr unsigned kMoveUserObject = 1;      // CUuserObjectRetain_flags

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUdevResource, padded in case a later driver makes it larger.
struct Resource {
  alignas(8) char header[96];
  unsigned multiprocessor_count;
  char rest[412];
};
constexpr int kMultiprocessorResource = 1;  // CUdevResourceType

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// CUtensorMapDataType
enum MapType {
  kMapU8,
  kMapU16,
  kMapU32,
  kMapI32,
  kMapU64,
  kMapI64,
  kMapF16,
  kMapF32,
  kMapF64,
  kMapBf16,
  kMapTf32 = 11
};

}  // namespace kilnjit::cuda
