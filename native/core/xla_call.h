// Runs a `kilnjit.op` as an XLA FFI call, on XLA's threads and without Python.
//
// When JAX traces a call, Python checks and packs the arguments, and registers the constant parts as an XlaCall with a
// key. At run time, XLA passes the handler the key, the buffers, and the sizes and scalars (see xla_values.h).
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
  const Frame* packed;          // The arguments packed at trace time. Supplies the defaults and the null pointers.
  std::vector<Buffer> buffers;  // The inputs come first, and then the outputs.
  std::vector<Map> maps;
  std::vector<uint32_t> stream_parameters;
  std::optional<int64_t> success;  // If set, the function returns a status code, and only this value means success.
  bool returns_result;             // The function's result goes to one more buffer, after the outputs.
  // Returns the kernel as loaded in the given context. Throws a std::exception if loading fails.
  std::function<LoadedKernel&(const ContextScope&)> kernel_in;
};

// Returns false if the key is already registered. After a true result, never free anything that `call` points to.
bool register_xla_call(int64_t key, XlaCall call);

xla::Error* run_xla_call_on_cpu(xla::CallFrame* frame);
xla::Error* run_xla_call_on_gpu(xla::CallFrame* frame);
// XLA may record this handler's work in a CUDA graph. Use it only for kernels: a host function may synchronize with the
// device, which is not allowed during recording.
xla::Error* run_recordable_xla_call_on_gpu(xla::CallFrame* frame);

}  // namespace kilnjit
