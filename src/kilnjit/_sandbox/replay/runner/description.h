// Defines the types with which the generated header call.h describes a captured call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

enum class On { host, gpu, npu };
enum class Memory { host, cuda, managed, npu };

// A range of memory that is loaded from a file before the call. Overlapping arrays share one region.
struct Region {
  Memory memory;
  size_t size;
  size_t remainder;  // The captured address modulo 256, which the replay reproduces to get the same alignment.
  const char* file;
  const char* symbol;  // Empty unless the region is a global variable in the binary.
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
  TensorMap map;                 // `map.shape` is empty unless the argument is a tensor map.
  std::vector<Argument> fields;  // For a struct: the fields that hold an address, a tensor map or a stream.
  size_t place;                  // For a field: its byte offset in the struct.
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
