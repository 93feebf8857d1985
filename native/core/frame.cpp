#include "core/frame.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"
#include "core/numbers.h"

namespace kilnjit {
namespace {

bool is_aligned(uintptr_t address, const Parameter& parameter) { return (address & (parameter.align - 1)) == 0; }

// A kilnjit::Tensor is an address, then a shape, then strides.
int64_t* tensor_shape(void* packed) { return static_cast<int64_t*>(packed) + 1; }
int64_t* tensor_strides(void* packed, int rank) { return tensor_shape(packed) + rank; }

}  // namespace

Frame::Frame(const Plan& plan)
    : plan_(plan), count_(plan.slot_count), scratch_(plan.packed_size + count_ * (sizeof(void*) + sizeof(State))) {
  arguments_ = reinterpret_cast<void**>(scratch_.data() + plan.packed_size);
  states_ = reinterpret_cast<State*>(arguments_ + count_);
  for (size_t index = 0; index < count_; ++index) {
    arguments_[index] = scratch_.data() + plan.parameters[index].offset;
    states_[index].needs = 0;
  }
}

void Frame::copy_values(const Frame& other) { std::memcpy(scratch_.data(), other.scratch_.data(), plan_.packed_size); }

// Keep this function small. The driver's launch code evicts it from the CPU's caches, so each call must fetch it again.
bool Frame::try_pack_torch_tensor(size_t index, const torch::Tensor& source, bool allow_strides) {
  const Parameter& parameter = plan_.parameters[index];
  dlpack::Tensor tensor;
  if (!torch::try_describe(source, tensor) || !tensor.strides) return false;

  int64_t count = 1;
  int64_t span = 1;  // Elements from the first to the last, gaps included.
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const bool is_dense = tensor.strides[axis] == count || tensor.shape[axis] == 1;
    if (!is_dense && !allow_strides) return false;
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
    count *= tensor.shape[axis];
  }
  const Dtype dtype = dtype_from_dlpack(tensor.code, tensor.bits, tensor.lanes);
  const uint32_t itemsize = tensor.bits * tensor.lanes / 8;
  if (tensor.device_type != plan_.usual_device_type || count == 0) return false;
  if (!is_aligned(tensor.address(), parameter) || static_cast<uint64_t>(span * itemsize) < parameter.min_size) {
    return false;
  }
  if (!parameter.accepts(dtype) || parameter.needs_comparing(dtype)) return false;
  if (!torch::has_memory(source, tensor, span * itemsize)) return false;

  if (parameter.kind == Kind::tensor) {
    if (static_cast<uint32_t>(tensor.ndim) != parameter.rank || itemsize != parameter.element_size) return false;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      tensor_shape(packed(index))[axis] = tensor.shape[axis];
      tensor_strides(packed(index), tensor.ndim)[axis] = tensor.strides[axis];
    }
  }
  if (tensor.device_type != dlpack::kCpu) {
    if (device_ >= 0 && device_ != tensor.device_id) return false;
    device_ = tensor.device_id;
    frameworks_ |= bit(Framework::torch);
  }
  address_at(index) = reinterpret_cast<void*>(tensor.address());
  return true;
}

bool Frame::try_pack_plain_host_array(size_t index, char* data, Dtype dtype, size_t itemsize) {
  const Parameter& parameter = plan_.parameters[index];
  if (!plan_.is_plain() || !data || !is_aligned(reinterpret_cast<uintptr_t>(data), parameter)) return false;
  if (!parameter.accepts(dtype) || parameter.needs_comparing(dtype)) return false;
  if (parameter.is_reference || parameter.has_extent || itemsize < parameter.min_size) return false;
  address_at(index) = data;
  return true;
}

void Frame::pack_pointer(size_t index, const Array& array, bool allow_strides) {
  pack_pointer_of_any_length(index, array, allow_strides);
  const Parameter& parameter = plan_.parameters[index];
  const bool takes_empty = !parameter.is_reference && !parameter.has_extent;
  if (takes_empty && static_cast<uint64_t>(array.itemsize) >= parameter.min_size) [[likely]]
    return;
  const int64_t size = array.element_count() == 0 ? 0 : array.reach();
  if (size == 0 ? !takes_empty : static_cast<uint64_t>(size) < parameter.min_size) refuse("length", {size});
}

void Frame::pack_pointer_of_any_length(size_t index, const Array& array, bool allow_strides) {
  check_array(index, array, allow_strides);
  address_at(index) = array.data;
}

void Frame::pack_description(size_t index, const Array& array, char* room) {
  const Parameter& parameter = plan_.parameters[index];
  const int code = dlpack_code_of(array.dtype);
  if (code < 0 || array.device_type < 0) refuse("undescribable");
  if (array.element_count() > 0) {
    if (array.readonly && !parameter.takes_read_only) refuse("readonly");
    if (!array.data) refuse("no_memory");
    check_memory(index, array);
  }
  auto* shape = reinterpret_cast<int64_t*>(room + sizeof(dlpack::Tensor));
  std::copy_n(array.shape, array.ndim, shape);
  array.element_strides(shape + array.ndim);
  const dlpack::Tensor description{
      .data = array.data,
      .device_type = array.device_type,
      .device_id = std::max(array.device, 0),
      .ndim = array.ndim,
      .code = static_cast<uint8_t>(code),
      .bits = static_cast<uint8_t>(8 * array.itemsize),
      .lanes = 1,
      .shape = shape,
      .strides = shape + array.ndim,
      .byte_offset = 0,
  };
  const bool is_pointer = parameter.kind == Kind::pointer;
  std::memcpy(is_pointer ? room : packed(index), &description, sizeof description);
  if (is_pointer) address_at(index) = room;
}

// A span is an address and then a count.
void Frame::pack_span(size_t index, const Array& array) {
  check_array(index, array, false);
  const int64_t size = array.element_count() * array.itemsize;
  const Parameter& parameter = plan_.parameters[index];
  if (size % parameter.element_size != 0) refuse("itemsize", {array.itemsize});
  if (parameter.has_extent && static_cast<uint64_t>(size) != parameter.min_size) refuse("length", {size});
  address_at(index) = array.data;
  store(static_cast<char*>(packed(index)) + sizeof(void*), size / parameter.element_size);
}

void Frame::pack_tensor(size_t index, const Array& array) {
  const Parameter& parameter = plan_.parameters[index];
  if (static_cast<uint32_t>(array.ndim) != parameter.rank) refuse("rank", {array.ndim});
  check_array(index, array, true);
  // The shape of a Tensor<Struct> counts structs, so each element of the array must be one struct.
  if (parameter.element_size != 0 && array.itemsize != parameter.element_size) refuse("itemsize", {array.itemsize});
  address_at(index) = array.data;
  std::memcpy(tensor_shape(packed(index)), array.shape, parameter.rank * sizeof(int64_t));
  array.element_strides(tensor_strides(packed(index), array.ndim));
}

void Frame::pack_record(size_t index, const Array& array) {
  if (!array.is_on_host() || !array.is_contiguous()) refuse("type");
  const int64_t size = array.element_count() * array.itemsize;
  if (size != plan_.parameters[index].size) refuse("size", {size});
  std::memcpy(packed(index), array.data, static_cast<size_t>(size));
}

void Frame::pack_tensor_map(size_t index, const TensorMap& map) {
  note_device(map.device, map.framework);
  note_producer(index, map.framework);
  std::memcpy(packed(index), map.bytes, sizeof map.bytes);
}

void Frame::pack_stream(size_t index, void* stream) {
  stream_argument_ = stream;
  address_at(index) = stream;
}

void Frame::pack_current_stream(size_t index) {
  add_need(index, kCurrentStream);
  address_at(index) = nullptr;
}

void Frame::pack_address(size_t index, void* address) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  if (!is_aligned(number, plan_.parameters[index])) refuse("alignment", {static_cast<int64_t>(number)});
  if (!address && plan_.parameters[index].is_reference) refuse("null");
  address_at(index) = address;
}

void Frame::pack_address_of(size_t index, const Array& array) {
  if (array.is_on_host()) {
    if (plan_.is_kernel()) add_need(index, kKeepingAlive);
  } else if (array.is_in_memory_of(plan_.table)) {
    note_device_array(index, array);
  }
  pack_address(index, array.data);
}

void Frame::pack_struct_address(size_t index) {
  address_at(index) = struct_bytes(index);
  if (!plan_.is_kernel()) return;
  add_need(index, kDeviceCopy);
  add_need(index, kKeepingAlive);
}

void Frame::check_array(size_t index, const Array& array, bool allow_strides) {
  const Parameter& parameter = plan_.parameters[index];
  if (!parameter.accepts(array.dtype)) refuse_with_text("dtype", name_of(array.dtype));
  // Nothing can be read or written through an empty array, so skip the remaining checks.
  if (array.element_count() == 0) return;
  if (!allow_strides && !array.is_contiguous()) refuse("strides");
  if (array.readonly && parameter.is_written) refuse("readonly");
  if (!array.data) refuse("no_memory");
  check_memory(index, array);
  const auto address = reinterpret_cast<uintptr_t>(array.data);
  if (!is_aligned(address, parameter)) refuse("alignment", {static_cast<int64_t>(address)});
}

void Frame::check_memory(size_t index, const Array& array) {
  const DeviceTable& table = plan_.table;
  if (array.is_on_host()) {
    if (plan_.is_plain()) return;
    if (!table.takes_host_arrays) refuse_with_text("memory", table.name);
    return add_need(index, kHostMemory);
  }
  if (!array.is_in_memory_of(table)) refuse_with_text("memory", table.name);
  if (plan_.is_plain() && array.device_type != table.managed_type) refuse("device_memory");
  note_device_array(index, array);
}

void Frame::note_device_array(size_t index, const Array& array) {
  note_device(array.device, array.framework);
  note_producer(index, array.framework);
  if (array.device_type == plan_.table.managed_type) add_need(index, kManagedMemory);
}

void Frame::note_device(int array_device, Framework framework) {
  if (device_ < 0) device_ = array_device;
  // A host function may copy between devices, so allow it arrays from several devices, unless the device type accepts
  // no host arrays. The function runs in the context of its first device array.
  const bool needs_one_device = plan_.is_kernel() || !plan_.table.takes_host_arrays;
  if (needs_one_device && device_ != array_device) refuse("two_devices", {array_device, device_});
  frameworks_ |= bit(framework);
}

void Frame::note_producer(size_t index, Framework framework) {
  // A torch or CuPy array needs no wait and need not be kept alive. The call runs on the framework's current stream,
  // and the framework reuses freed memory only for work that is queued later on that stream.
  if (has_current_stream(framework)) return;
  states_[index].producer = framework;
  add_need(index, kKeepingAlive);
  if (framework != Framework::jax) add_need(index, kOrdering);
}

void Frame::add_need(size_t index, Need need) {
  states_[index].needs |= need;
  all_needs_ |= need;
}

void Frame::map_host_memory() {
  for (size_t index = 0; index < count_; ++index) {
    if (!needs(index, kHostMemory)) continue;
    if (!plan_.table.is_usable()) refuse_argument("host_memory", index);  // Without a driver, no memory is pinned.
    const ContextScope context(plan_.table, device_);
    address_at(index) = plan_.table.map_host_memory(device_, address_at(index));
    if (!address_at(index)) refuse_argument("host_memory", index);
    add_need(index, kKeepingAlive);
  }
}

void Frame::find_pinned_memory() {
  for (size_t index = 0; index < count_; ++index) {
    if (!needs(index, kHostMemory)) continue;
    // For a DLTensor parameter, address_at(index) may not be the array's address, so assume that the array is pinned.
    if (plan_.parameters[index].takes_description || plan_.table.map_host_memory(device_, address_at(index))) {
      add_need(index, kKeepingAlive);
    }
  }
}

}  // namespace kilnjit
