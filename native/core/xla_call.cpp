#include "core/xla_call.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <unordered_map>

#include "core/errors.h"
#include "core/host_function.h"
#include "core/numbers.h"

namespace kilnjit {
namespace {

// Calls are only ever added. The table is never destroyed, since XLA may still run while the process exits.
std::shared_mutex calls_mutex;
auto& calls = *new std::unordered_map<int64_t, XlaCall>;

constexpr int kHost = -1;

// This is where a call runs.
struct Place {
  int device = kHost;
  void* stream = nullptr;
};

Dtype dtype_of(xla::DataType type) {
  using namespace xla;
  using enum Dtype;
  switch (type) {
    case kPred: return boolean;
    case kS8: return int8;
    case kS16: return int16;
    case kS32: return int32;
    case kS64: return int64;
    case kU8: return uint8;
    case kU16: return uint16;
    case kU32: return uint32;
    case kU64: return uint64;
    case kF16: return float16;
    case kBF16: return bfloat16;
    case kF32: return float32;
    case kF64: return float64;
    case kC64: return complex64;
    case kC128: return complex128;
    case kF8E4M3FN: return float8_e4m3fn;
    case kF8E4M3FNUZ: return float8_e4m3fnuz;
    case kF8E5M2: return float8_e5m2;
    case kF8E5M2FNUZ: return float8_e5m2fnuz;
    case kF8E8M0FNU: return float8_e8m0fnu;
    default: return other;
  }
}

const XlaCall* find_call(const xla::Attributes& attributes) {
  if (attributes.count != 1 || attributes.types[0] != xla::kScalarAttribute) return nullptr;
  const auto& key = *static_cast<const xla::Scalar*>(attributes.items[0]);
  if (key.dtype != xla::kS64) return nullptr;
  const std::shared_lock lock(calls_mutex);
  const auto found = calls.find(fetch<int64_t>(key.value));
  return found == calls.end() ? nullptr : &found->second;
}

// The sizes were packed when the call was traced, so a buffer that a transformation has changed since is refused.
Array read_buffer(const XlaCall& call, const xla::CallFrame& frame, size_t index, const Place& place) {
  const auto input_count = static_cast<size_t>(frame.arguments.count);
  const xla::Buffer& buffer =
      index < input_count ? *frame.arguments.items[index] : *frame.results.items[index - input_count];
  const XlaCall::Buffer& traced = call.buffers[index];
  const bool has_shape = std::equal(buffer.shape, buffer.shape + buffer.rank, traced.shape.begin(), traced.shape.end());
  if (!has_shape || dtype_of(buffer.dtype) != traced.dtype) {
    throw std::runtime_error("got a buffer with another shape or dtype than it was traced with.");
  }
  Array array;
  array.data = static_cast<char*>(buffer.data);
  array.shape = buffer.shape;
  array.strides = nullptr;
  array.itemsize = traced.itemsize;
  array.stride_unit = 1;
  array.ndim = static_cast<int>(buffer.rank);
  array.dtype = traced.dtype;
  array.readonly = index < input_count;
  array.place_on(place.device == kHost ? dlpack::kCpu : dlpack::kCuda, place.device, Framework::jax);
  return array;
}

void set_to_zero(const Array& array, const Place& place) {
  const auto size = static_cast<size_t>(array.element_count() * array.itemsize);
  if (size == 0) return;
  if (place.device == kHost) {
    std::memset(array.data, 0, size);
  } else {
    check(driver().set_memory(array.data, 0, size, place.stream), "clearing an output");
  }
}

void pack_array(const Plan& plan, size_t parameter, const Array& array, Frame& arguments) {
  try {
    switch (plan.parameters[parameter].kind) {
      case Kind::tensor: return arguments.pack_tensor(parameter, array);
      case Kind::span: return arguments.pack_span(parameter, array);
      default: return arguments.pack_pointer(parameter, array, false);
    }
  } catch (const Refusal& refusal) {
    throw std::runtime_error("cannot take XLA's buffer as argument " + std::to_string(parameter + 1) +
                             ", because of its " + refusal.reason + ".");
  }
}

void call_function(const Plan& plan, const Frame& arguments) {
  const Scratch result(plan.result.size);
  const auto call = [&](void** packed) { return call_host_function(plan.thunk, packed, result.data()); };
  if (const auto thrown = arguments.with_arguments(nullptr, call)) throw std::runtime_error("threw " + *thrown);
  if (plan.result.kind == Kind::status && fetch<int>(result.data()) != 0) {
    throw std::runtime_error("returned the CUDA status " + std::to_string(fetch<int>(result.data())) + ".");
  }
}

void check_place(const XlaCall& call, const Place& place) {
  const Target target = call.plan->target;
  if (place.device == kHost) {
    if (target == Target::kernel) throw std::runtime_error("is a kernel, but JAX runs it on the CPU.");
  } else if (target == Target::host) {
    throw std::runtime_error("is host code, but JAX runs it on a GPU. Put its arrays on the CPU with jax.device_put.");
  } else if (target == Target::cuda_host && call.stream_parameters.empty()) {
    throw std::runtime_error("takes no stream, so its work could not be ordered with XLA's. Add a cudaStream_t to it.");
  }
}

void run(const XlaCall& call, const xla::CallFrame& frame, const Place& place) {
  check_place(call, place);
  if (frame.arguments.count + frame.results.count != std::ssize(call.buffers)) {
    throw std::runtime_error("got another number of buffers than it was traced with.");
  }
  std::optional<ContextScope> context;
  if (place.device != kHost) context.emplace(place.device);
  Frame arguments(*call.plan);
  arguments.copy_values(*call.packed);
  for (size_t index = 0; index < call.buffers.size(); ++index) {
    const XlaCall::Buffer& buffer = call.buffers[index];
    const Array array = read_buffer(call, frame, index, place);
    if (buffer.parameter) pack_array(*call.plan, *buffer.parameter, array, arguments);
    if (buffer.is_zeroed) set_to_zero(array, place);
  }
  for (const XlaCall::Map& rule : call.maps) {
    TensorMap map;
    make_tensor_map(read_buffer(call, frame, rule.buffer, place), rule.request, map);
    arguments.pack_tensor_map(rule.parameter, map);
  }
  for (const size_t parameter : call.stream_parameters) arguments.pack_stream(parameter, place.stream);

  if (call.plan->target != Target::kernel) return call_function(*call.plan, arguments);
  if (!call.options.is_empty()) call.kernel_in(*context).launch(call.options, arguments, place.stream);
}

// This must be called from a catch block.
[[gnu::cold]] std::string describe_failure() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (const BadTensorMap& error) {
    return "has a tensor map that " + error.message;
  } catch (const LaunchFailure& failure) {
    return "could not be launched: " + status_name(failure.result) + ".";
  } catch (const DriverError& error) {
    return std::string("failed while ") + error.action + ": " + status_name(error.result) + ".";
  } catch (const DriverUnavailable&) {
    return "cannot use the CUDA driver.";
  } catch (const Refusal& refusal) {
    return std::string("cannot be launched, because of its ") + refusal.reason + ".";
  }
}

[[gnu::cold]] xla::Error* make_error(const xla::CallFrame& frame, const std::string& message) {
  xla::ErrorArguments arguments{{sizeof arguments, nullptr}, message.c_str(), xla::kInvalidArgument};
  return frame.api->create_error(&arguments);
}

xla::Error* find_place(const xla::CallFrame& frame, Place& place) {
  xla::Question<void*> stream{{sizeof stream, nullptr}, frame.context, nullptr};
  if (xla::Error* error = frame.api->get_stream(&stream)) return error;
  if (frame.api->header.size < sizeof(xla::Api)) return make_error(frame, "kilnjit needs a later version of jaxlib.");
  xla::Question<int32_t> device{{sizeof device, nullptr}, frame.context, 0};
  if (xla::Error* error = frame.api->get_device(&device)) return error;
  place = {device.answer, stream.answer};
  return nullptr;
}

xla::Error* handle(const xla::CallFrame& frame, bool is_on_gpu, uint32_t traits) {
  // When a handler is registered, XLA calls it once to ask for its version and its traits.
  xla::Extension* extension = frame.header.extension;
  if (extension && extension->type == xla::kMetadataExtension) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
    metadata.version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, xla::kMinorVersion};
    metadata.traits = traits;
    return nullptr;
  }
  const XlaCall* call = find_call(frame.attributes);
  if (!call) return make_error(frame, "this program calls a kilnjit operator that this process has not traced.");
  Place place;
  if (is_on_gpu) {
    if (xla::Error* error = find_place(frame, place)) return error;
  }
  try {
    run(*call, frame, place);
    return nullptr;
  } catch (...) {
    return make_error(frame, call->label + " " + describe_failure());
  }
}

}  // namespace

bool register_xla_call(int64_t key, XlaCall call) {
  const std::unique_lock lock(calls_mutex);
  return calls.try_emplace(key, std::move(call)).second;
}

xla::Error* run_xla_call_on_cpu(xla::CallFrame* frame) { return handle(*frame, false, 0); }

xla::Error* run_xla_call_on_gpu(xla::CallFrame* frame) { return handle(*frame, true, 0); }

xla::Error* run_recordable_xla_call_on_gpu(xla::CallFrame* frame) {
  return handle(*frame, true, xla::kCommandBufferCompatible);
}

}  // namespace kilnjit
