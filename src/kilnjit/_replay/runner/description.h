// The types in which call.h describes a captured call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

enum class On { host, gpu, npu };
enum class Memory { host, cuda, managed, npu };

struct Region {
  Memory memory;
  size_t size, remainder;  // Of its address, by 256.
  const char* file;
  const char* symbol;  // Of a variable in the binary, or empty.
};

struct TensorMap {
  int type;
  std::vector<uint64_t> shape, strides;
  std::vector<unsigned> box;
  int swizzle, l2_promotion, oob_fill;
};

struct Argument {
  std::string packed;
  bool is_stream;
  int region;  // Where its address leads, or -1.
  size_t offset;
  TensorMap map;
};

struct Output {
  const char *name, *dtype, *file;
  int region;
  size_t start, size;
};

struct Launch {
  unsigned grid[3], block[3], shared_bytes, cluster[3];
  bool cooperative, pdl;
};
