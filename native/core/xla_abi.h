// Declares the parts of XLA's FFI that the core uses. tests/call/test_abi.py compares them with xla/ffi/api/c_api.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kilnjit::xla {

// The FFI version that kilnjit's handlers need. An XLA that no longer supports this version rejects the handlers.
constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 1;

constexpr int kMetadataExtension = 1;
constexpr int kInvalidArgument = 3;
constexpr int kScalarAttribute = 3;
constexpr int kStringAttribute = 4;
constexpr uint32_t kCommandBufferCompatible = 1;

enum DataType : int {
  kPred = 1,
  kS8 = 2,
  kS16 = 3,
  kS32 = 4,
  kS64 = 5,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kU64 = 9,
  kF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 15,
  kBF16 = 16,
  kC128 = 18,
  kF8E5M2 = 19,
  kF8E4M3FN = 20,
  kF8E5M2FNUZ = 24,
  kF8E4M3FNUZ = 25,
  kF8E8M0FNU = 33,
};

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  DataType dtype;
  void* data;
  int64_t rank;
  int64_t* shape;
};

struct Scalar {
  DataType dtype;
  void* value;
};

struct ByteSpan {
  const char* data;
  size_t size;
};

// A call's arguments, or its results.
struct Buffers {
  Header header;
  int64_t count;
  int* types;
  Buffer** items;
};

struct Attributes {
  Header header;
  int64_t count;
  int* types;
  void* names;
  void** items;
};

struct ErrorArguments {
  Header header;
  const char* message;
  int code;
};

// The arguments of get_stream or get_device. XLA writes the result to `answer`.
template <class Value>
struct Question {
  Header header;
  void* context;
  Value answer;
};

struct Error;

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*create_error)(ErrorArguments*);
  void* unused_before_stream[3];
  Error* (*get_stream)(Question<void*>*);
  void* unused_before_device[12];
  Error* (*get_device)(Question<int32_t>*);
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

using Handler = Error* (*)(CallFrame*);

}  // namespace kilnjit::xla
