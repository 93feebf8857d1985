// Runs an operator as a call of XLA's FFI, on XLA's threads and without Python.
//
// JAX knows the shapes and the numbers when it traces a call, so Python checks and packs the call then, and registers
// under a key what all such calls share. XLA gives the handler that key, the buffers, and the values of xla_values.h.
#pragma once

#include <string>

#include "core/kernel.h"
#include "core/xla_abi.h"

namespace kilnjit {

struct XlaCall {
  struct Buffer {
    Dtype dtype;
    int64_t itemsize;
    std::optional<size_t> parameter;  // It is empty if only tensor maps refer to the buffer.
    bool is_zeroed;
  };
  struct Map {
    size_t buffer;
    size_t parameter;
    MapRequest request;
  };

  std::string label;
  const Plan* plan;
  const Frame* packed;          // The defaults and the null pointers come from here.
  std::vector<Buffer> buffers;  // The inputs come first, and then the outputs.
  std::vector<Map> maps;
  std::vector<uint32_t> stream_parameters;
  std::optional<int64_t> success;  // The function returns a status, and any other value is an error.
  bool returns_result;             // The function's result goes to a further buffer, after the outputs.
  // Returns the kernel in a context. If it cannot be loaded there, this throws a std::exception.
  std::function<LoadedKernel&(const ContextScope&)> kernel_in;
};

// Returns false if the key has a call already. Otherwise all that the call points to must live as long as the process.
bool register_xla_call(int64_t key, XlaCall call);

xla::Error* run_xla_call_on_cpu(xla::CallFrame* frame);
xla::Error* run_xla_call_on_gpu(xla::CallFrame* frame);
// XLA may record this one into a CUDA graph. That suits a kernel, but a host function could wait for the device.
xla::Error* run_recordable_xla_call_on_gpu(xla::CallFrame* frame);

}  // namespace kilnjit
