// Runs an operator as a call of XLA's FFI, on XLA's threads and without Python.
//
// Python checks and packs a call when JAX traces it, and registers the parts that do not vary under a key. At run time,
// XLA gives the handler that key, the buffers, and the sizes and numbers that xla_values.h reads.
#pragma once

#include <string>

#include "core/kernel.h"
#include "core/xla_abi.h"

namespace kilnjit {

struct XlaCall {
  struct Buffer {
    Dtype dtype;
    int64_t itemsize;
    std::optional<size_t> parameter;  // Empty if only tensor maps refer to the buffer.
    bool is_zeroed;
  };
  struct Map {
    size_t buffer;
    size_t parameter;
    MapRequest request;
  };

  std::string label;
  const Plan* plan;
  const Frame* packed;          // Supplies the default arguments and the null pointers.
  std::vector<Buffer> buffers;  // The inputs come first, and then the outputs.
  std::vector<Map> maps;
  std::vector<uint32_t> stream_parameters;
  std::optional<int64_t> success;  // If set, the function returns a status, and any other value is an error.
  bool returns_result;             // The function's result goes to one more buffer, after the outputs.
  // Returns the kernel in a context. Throws a std::exception if it cannot be loaded there.
  std::function<LoadedKernel&(const ContextScope&)> kernel_in;
};

// Returns false if the key is taken. Otherwise, all that the call points to must live as long as the process.
bool register_xla_call(int64_t key, XlaCall call);

xla::Error* run_xla_call_on_cpu(xla::CallFrame* frame);
xla::Error* run_xla_call_on_gpu(xla::CallFrame* frame);
// XLA may record this handler into a CUDA graph. It is only for kernels, since a host function may wait for the device.
xla::Error* run_recordable_xla_call_on_gpu(xla::CallFrame* frame);

}  // namespace kilnjit
