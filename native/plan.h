// Everything about a call that the signature decides, worked out once.
#pragma once

#include <vector>

#include "dtype.h"
#include "python.h"

namespace kilnjit {

// The names are those of Type.kind in signature.py.
enum class Kind : uint8_t { pointer, tensor, integer, real, complex, stream, record, tensor_map, none, text, status };

struct Parameter {
  Ref name;  // Interned, or None.
  Kind kind;
  Dtype dtype;                  // Of a value.
  mutable DtypeSet accepts;     // Of a pointer's or a tensor's elements.
  DtypeSet doubtful;            // These join `accepts` after one warning.
  uint32_t size;                // Of the argument.
  uint32_t align;               // That an address must have.
  uint32_t rank, element_size;  // Of a tensor.
  uint32_t offset;              // In the frame.
  bool writes, takes_stream, takes_text;
};

// A kernel as loaded in one context.
struct Instance {
  unsigned long long context;
  void* function;
  unsigned grid_unit[3];  // How many blocks the driver launches for each one in the grid that it is given.
  unsigned shared_limit;
  bool large_clusters;
};

enum class Target : uint8_t { host, cuda_host, npu_host, kernel };

struct Plan {
  // `description` is the tuple that plans.py makes.
  explicit Plan(PyObject* description);

  Ref signature;  // For messages.
  // Kernels: device, context id -> function handle and grid unit. NPUs: device -> a context manager that yields the
  // stream. Others: status -> its text.
  Ref load;
  Target target;
  int usual_device;  // As DLPack numbers them. 0 for none.
  void (*thunk)(void** arguments, void* result) = nullptr;
  Parameter result;
  std::vector<Parameter> parameters;
  size_t required;  // Streams at the end may be left out.
  size_t value_bytes = 0;
  std::vector<Instance> instances;
};

}  // namespace kilnjit
