#include "core/xla_call.h"

#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <unordered_map>

#include "core/errors.h"
#include "core/host_function.h"
#include "core/numbers.h"
#include "core/running_calls.h"
#include "core/xla_denormals.h"
#include "core/xla_values.h"

namespace kilnjit {
namespace {

// The registered calls, by key. Nothing here is ever freed, since XLA may still run while the process exits.
std::shared_mutex calls_mutex;
auto& calls = *new std::unordered_map<int64_t, XlaCall>;

constexpr int kHost = -1;
constexpr const char* kOtherBuffer = "got a buffer with another shape or dtype than when JAX traced the call.";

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

// Looks up the call by its "key" attribute. XLA sorts the attributes by name, so "key" comes first, before "values".
const XlaCall* find_call(const xla::Attributes& attributes) {
  if (attributes.count < 1 || attributes.types[0] != xla::kScalarAttribute) return nullptr;
  const auto& key = *static_cast<const xla::Scalar*>(attributes.items[0]);
  if (key.dtype != xla::kS64) return nullptr;
  const std::shared_lock lock(calls_mutex);
  const auto found = calls.find(fetch<int64_t>(key.value));
  return found == calls.end() ? nullptr : &found->second;
}

// Counts the input arrays. Without a "values" attribute, the last operand holds the bytes for XlaValues, not an input.
size_t input_count_of(const xla::CallFrame& frame) {
  const bool has_values_operand = frame.attributes.count == 1;
  return static_cast<size_t>(frame.arguments.count) - has_values_operand;
}

// Returns the bytes for XlaValues. If they are in device memory, they are first copied into `copy`.
std::string_view find_values(const DeviceTable& table, const xla::CallFrame& frame, const Place& place,
                             std::string& copy) {
  if (frame.attributes.count > 1) {
    if (frame.attributes.types[1] != xla::kStringAttribute) return {};
    const auto& text = *static_cast<const xla::ByteSpan*>(frame.attributes.items[1]);
    return {text.data, text.size};
  }
  const xla::Buffer& operand = *frame.arguments.items[frame.arguments.count - 1];
  if (operand.dtype != xla::kU8 || operand.rank != 1) return {};
  const auto size = static_cast<size_t>(operand.shape[0]);
  if (place.device == kHost) return {static_cast<const char*>(operand.data), size};
  copy.resize(size);
  table.copy(copy.data(), operand.data, size, place.stream);
  table.wait(place.stream);
  return copy;
}

Array read_buffer(const XlaCall& call, const xla::CallFrame& frame, size_t index, const Place& place) {
  const size_t input_count = input_count_of(frame);
  const xla::Buffer& buffer =
      index < input_count ? *frame.arguments.items[index] : *frame.results.items[index - input_count];
  const XlaCall::Buffer& traced = call.buffers[index];
  Array array;
  array.data = static_cast<char*>(buffer.data);
  array.shape = buffer.shape;
  array.strides = nullptr;
  array.itemsize = traced.itemsize;
  array.stride_unit = 1;
  array.ndim = static_cast<int>(buffer.rank);
  array.dtype = dtype_of(buffer.dtype);
  array.readonly = index < input_count;
  array.place_on(place.device == kHost ? dlpack::kCpu : call.plan->table.device_type, place.device, Framework::jax);
  return array;
}

void set_to_zero(const DeviceTable& table, const Array& array, const Place& place) {
  const auto size = static_cast<size_t>(array.element_count() * array.itemsize);
  if (size == 0) return;
  if (place.device == kHost) {
    std::memset(array.data, 0, size);
  } else {
    table.set_to_zero(array.data, size, place.stream);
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
                             ": it fails the '" + refusal.reason + "' check.");
  }
}

int64_t read_status(const Parameter& result, const char* bytes) {
  switch (result.dtype) {
    case Dtype::boolean:
    case Dtype::uint8: return fetch<uint8_t>(bytes);
    case Dtype::int8: return fetch<int8_t>(bytes);
    case Dtype::uint16: return fetch<uint16_t>(bytes);
    case Dtype::int16: return fetch<int16_t>(bytes);
    case Dtype::uint32: return fetch<uint32_t>(bytes);
    case Dtype::int32: return fetch<int32_t>(bytes);
    default: return fetch<int64_t>(bytes);
  }
}

void check_status(const XlaCall& call, const char* bytes) {
  const Parameter& result = call.plan->result;
  if (!call.success && result.kind != Kind::status) return;
  const int64_t status = read_status(result, bytes);
  if (status == call.success.value_or(0)) return;
  if (!call.success) throw std::runtime_error("returned the CUDA status " + std::to_string(status) + ".");
  throw std::runtime_error("returned " + std::to_string(status) + ", but " + std::to_string(*call.success) +
                           " means success. If the result is not a status code, pass result= to kilnjit.op.");
}

void write_result(const Plan& plan, const char* bytes, const xla::Buffer& buffer, const Place& place) {
  const Parameter& result = plan.result;
  if (buffer.rank != 0 || dtype_of(buffer.dtype) != result.dtype) throw std::runtime_error(kOtherBuffer);
  if (place.device == kHost) {
    std::memcpy(buffer.data, bytes, result.size);
  } else {
    plan.table.copy(buffer.data, bytes, result.size, place.stream);
  }
}

void call_function(const XlaCall& call, const Frame& arguments, const xla::CallFrame& frame, const Place& place) {
  const Plan& plan = *call.plan;
  const Scratch result(plan.result.size);
  const auto run_thunk = [&](void** packed) {
    const WithDenormals with_denormals;
    return call_host_function(plan.thunk, packed, result.data());
  };
  XlaCallRecord record;
  const auto thrown = arguments.with_arguments(nullptr, run_thunk);
  if (const std::string raised = record.end(); !raised.empty()) {
    throw std::runtime_error("called a Python callback, which raised " + raised);
  }
  if (thrown) throw std::runtime_error("threw " + *thrown);
  check_status(call, result.data());
  if (call.returns_result) {
    write_result(plan, result.data(), *frame.results.items[frame.results.count - 1], place);
  }
}

void check_place(const XlaCall& call, const Place& place) {
  const Plan& plan = *call.plan;
  if (place.device == kHost) {
    if (plan.is_kernel()) throw std::runtime_error("is a kernel, but JAX runs it on the CPU.");
  } else if (plan.is_plain()) {
    throw std::runtime_error("is host code, but JAX runs it on a GPU. Put its arrays on the CPU with jax.device_put.");
  } else if (!plan.is_kernel() && call.stream_parameters.empty()) {
    throw std::runtime_error("takes no stream, so it cannot run on XLA's stream. Add a cudaStream_t parameter.");
  }
}

void run(const XlaCall& call, const xla::CallFrame& frame, const Place& place) {
  check_place(call, place);
  const size_t buffer_count = input_count_of(frame) + static_cast<size_t>(frame.results.count);
  if (frame.arguments.count == 0 || buffer_count != call.buffers.size() + call.returns_result) {
    throw std::runtime_error("got a different number of buffers than when JAX traced the call.");
  }
  const DeviceTable& table = call.plan->table;
  std::optional<ContextScope> context;
  if (place.device != kHost) context.emplace(table, place.device);
  std::string copied_values;
  XlaValues values(find_values(table, frame, place, copied_values));
  Frame arguments(*call.plan);
  arguments.copy_values(*call.packed);
  for (size_t index = 0; index < call.buffers.size(); ++index) {
    const XlaCall::Buffer& buffer = call.buffers[index];
    const Array array = read_buffer(call, frame, index, place);
    // The sizes were packed at trace time, so refuse a buffer that a JAX transformation has changed since.
    const bool has_shape = values.next_shape_is({array.shape, static_cast<size_t>(array.ndim)});
    if (!has_shape || array.dtype != buffer.dtype) throw std::runtime_error(kOtherBuffer);
    if (buffer.parameter) pack_array(*call.plan, *buffer.parameter, array, arguments);
    if (buffer.is_zeroed) set_to_zero(table, array, place);
  }
  for (const XlaCall::Map& rule : call.maps) {
    TensorMap map;
    make_tensor_map(read_buffer(call, frame, rule.buffer, place), rule.request, map);
    arguments.pack_tensor_map(rule.parameter, map);
  }
  for (const size_t parameter : call.stream_parameters) arguments.pack_stream(parameter, place.stream);

  if (!call.plan->is_kernel()) {
    values.read_arguments(*call.plan, arguments);
    return call_function(call, arguments, frame, place);
  }
  const LaunchOptions options = values.read_launch();
  values.read_arguments(*call.plan, arguments);
  if (!options.is_empty()) launch(*context, call.kernel_in(*context), options, arguments, place.stream);
}

[[gnu::cold]] std::string status_text(const DeviceTable& table, int status) {
  const char* name = table.status_name(status);
  return name ? name : "error " + std::to_string(status);
}

// Must be called from a catch block.
[[gnu::cold]] std::string describe_failure(const DeviceTable& table) {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (const BadTensorMap& error) {
    return "has a tensor map that " + error.message;
  } catch (const LaunchFailure& failure) {
    return "could not be launched: " + status_text(table, failure.status) + ".";
  } catch (const DeviceError& error) {
    return std::string("failed while ") + error.action + ": " + status_text(table, error.status) + ".";
  } catch (const DeviceUnavailable&) {
    return "cannot use its device's driver.";
  } catch (const Refusal& refusal) {
    return std::string("cannot be launched: it fails the '") + refusal.reason + "' check.";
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
    return make_error(frame, call->label + " " + describe_failure(call->plan->table));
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
