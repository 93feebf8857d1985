// Defines the types that call.h uses to describe a captured call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

enum class On { host, gpu, npu };
enum class Memory { host, cuda, managed, npu };

// A stretch of memory that is filled from a file before the call. Arrays that overlap share one.
struct Region {
  Memory memory;
  size_t size;
  size_t remainder;  // The captured address modulo 256. The replay keeps it, so that the alignment is the same.
  const char* file;
  const char* symbol;  // This is empty unless the region is a variable in the binary.
};

// The arguments of cuTensorMapEncodeTiled.
struct TensorMap {
  int type;
  std::vector<uint64_t> shape, strides;
  std::vector<unsigned> box;
  int swizzle, l2_promotion, oob_fill;
};

struct Argument {
  std::string packed;  // The bytes that the captured call received.
  bool is_stream;
  int region;  // The index of the region that the argument points into, or -1.
  size_t offset;
  TensorMap map;                 // Its shape is empty unless the argument is a tensor map.
  std::vector<Argument> fields;  // These fields of a struct hold an address, a tensor map or a stream.
  size_t place;                  // A field is at this offset in its struct.
};

// A part of a region that is compared with a file after the call.
struct Output {
  const char *name, *dtype, *file;
  int region;
  size_t start, size;
};

struct Launch {
  unsigned grid[3], block[3], shared_bytes, cluster[3];
  bool cooperative, pdl;
};
