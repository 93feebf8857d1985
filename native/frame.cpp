#include "frame.h"

#include <cstring>

#include "driver.h"
#include "markers.h"
#include "numbers.h"
#include "refusal.h"
#include "retention.h"
#include "tensor_map.h"
#include "torch_tensor.h"

namespace kilnjit {
namespace {

Ref integer(long long value) { return own(PyLong_FromLongLong(value)); }

void* aligned(const Parameter& parameter, void* address) {
  if (reinterpret_cast<uintptr_t>(address) & (parameter.align - 1))
    refuse("alignment", own(PyLong_FromVoidPtr(address)));
  return address;
}

// The address at which the device sees host memory, or null if it is not pinned. A context must be current.
void* device_address_of(void* host_address) {
  void* mapped = nullptr;
  return driver().pointer_attribute(&mapped, cuda::kDevicePointer, host_address) == 0 ? mapped : nullptr;
}

void* text_address(PyObject* value) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (!text) refuse("unreadable");
  if (std::strlen(text) != static_cast<size_t>(size)) refuse("nul");
  return const_cast<char*>(text);
}

}  // namespace

Frame::Frame(const Plan& plan)
    : plan_(plan),
      count_(plan.parameters.size()),
      scratch_(plan.value_bytes + count_ * (sizeof(void*) + sizeof(Slot))),
      arguments_(reinterpret_cast<void**>(scratch_.data() + plan.value_bytes)),
      slots_(reinterpret_cast<Slot*>(arguments_ + count_)) {
  for (size_t i = 0; i < count_; ++i) slots_[i].value = nullptr;
}

Frame::~Frame() {
  for (size_t i = 0; i < started_; ++i) slots_[i].hold.release();
}

int Frame::traverse(visitproc visit, void* arg) const {
  for (size_t i = 0; i < started_; ++i) {
    Py_VISIT(slots_[i].hold.owner);
    Py_VISIT(slots_[i].hold.buffer.obj);
  }
  return 0;
}

void Frame::take_positional(PyObject* const* values, size_t count) {
  if (count > count_) refuse("too_many", integer(static_cast<long long>(count)));
  for (size_t i = 0; i < count; ++i) slots_[i].value = values[i];
}

void Frame::take_keyword(PyObject* name, PyObject* value) {
  // Keywords written in source are interned, as the parameters' names are; others need comparing.
  for (const bool by_text : {false, true}) {
    for (size_t i = 0; i < count_; ++i) {
      PyObject* own_name = plan_.parameters[i].name.get();
      if (by_text ? own_name == Py_None || PyUnicode_Compare(own_name, name) != 0 : own_name != name) continue;
      if (slots_[i].value) refuse("twice", {}, static_cast<int>(i));
      slots_[i].value = value;
      return;
    }
  }
  refuse("keyword", Ref::borrow(name));
}

void Frame::pack() {
  size_t i = 0;
  try {
    for (i = 0; i < plan_.required; ++i)
      if (!slots_[i].value) refuse("missing");
    for (i = 0; i < count_; ++i) {
      const Parameter& parameter = plan_.parameters[i];
      arguments_[i] = scratch_.data() + parameter.offset;
      if (pack_usual(parameter, slots_[i].value, arguments_[i])) [[likely]]
        continue;
      for (; started_ <= i; ++started_) slots_[started_].start();
      pack_one(parameter, slots_[i], arguments_[i]);
    }
  } catch (Refusal& refusal) {
    refusal.index = static_cast<int>(i);
    throw;
  }
}

// The commonest arguments take a short way, since the driver's own code pushes ours out of the processor's caches
// at every launch. An array or an int that it is not sure of is left to pack_one, which gives the reason for a refusal.
bool Frame::pack_usual(const Parameter& parameter, PyObject* value, void* out) {
  if (parameter.kind == Kind::integer) return pack_short_integer(parameter.dtype, value, out);
  if (parameter.kind == Kind::pointer && value == Py_None) {
    *static_cast<void**>(out) = nullptr;
    return true;
  }
  if (parameter.kind == Kind::pointer || parameter.kind == Kind::tensor)
    return pack_usual_tensor(parameter, value, out);
  if (parameter.kind != Kind::tensor_map) return false;
  pack_map(value, out);
  const Framework framework = reinterpret_cast<TensorMapObject*>(value)->framework;
  return framework == Framework::torch || framework == Framework::cupy;
}

void Frame::pack_map(PyObject* value, void* out) {
  if (!Py_IS_TYPE(value, &tensor_map_type)) refuse("type");
  const auto& map = *reinterpret_cast<TensorMapObject*>(value);
  check_unmoved(map);
  note_device(map.device, map.framework);
  std::memcpy(out, map.bytes, sizeof map.bytes);
}

bool Frame::pack_usual_tensor(const Parameter& parameter, PyObject* value, void* out) {
  bool any_strides = parameter.kind == Kind::tensor;
  if (Py_IS_TYPE(value, &strided_type)) {
    any_strides = true;
    value = reinterpret_cast<Marker*>(value)->value;
  }
  dlpack::Tensor tensor;
  if (!is_recent_torch_type(value) || !read_torch_tensor_quietly(value, tensor) || !tensor.strides) return false;
  int64_t count = 1, reach = 1;
  for (int axis = tensor.ndim; axis-- > 0; count *= tensor.shape[axis]) {
    if (tensor.strides[axis] != count && tensor.shape[axis] != 1 && !any_strides) return false;
    reach += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  const Dtype dtype = dtype_from_dlpack(tensor.code, tensor.bits, tensor.lanes);
  const uint32_t itemsize = tensor.bits * tensor.lanes / 8;
  if (tensor.device_type != plan_.usual_device || count == 0 || address & (parameter.align - 1)) return false;
  if (!(parameter.accepts & bit(dtype)) || !has_memory(value, tensor, reach * itemsize)) return false;
  if (is_lazy_view(value, tensor)) return false;
  if (parameter.kind == Kind::tensor) {
    if (static_cast<uint32_t>(tensor.ndim) != parameter.rank || itemsize != parameter.element_size) return false;
    int64_t* layout = static_cast<int64_t*>(out) + 1;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      layout[axis] = tensor.shape[axis];
      layout[tensor.ndim + axis] = tensor.strides[axis];
    }
  }
  if (tensor.device_type == dlpack::kCuda) {
    if (device >= 0 && device != tensor.device_id) return false;
    device = tensor.device_id;
    frameworks |= bit(Framework::torch);
  }
  *static_cast<uintptr_t*>(out) = address;
  return true;
}

[[gnu::noinline]] void Frame::pack_one(const Parameter& parameter, Slot& slot, void* out) {
  PyObject* value = slot.value;
  switch (parameter.kind) {
    case Kind::pointer: *static_cast<void**>(out) = address_for(parameter, slot); return;
    case Kind::integer: return pack_integer(parameter.dtype, value, out);
    case Kind::real: return pack_real(parameter.dtype, value, out);
    case Kind::complex: return pack_complex(parameter.dtype, value, out);
    case Kind::tensor: return pack_tensor(parameter, slot, static_cast<int64_t*>(out));
    case Kind::tensor_map:  // pack_usual has packed it.
      return note_producer(reinterpret_cast<TensorMapObject*>(value)->framework, slot);
    case Kind::stream:
      if (!value || value == Py_None || value == current_stream_marker) return defer(slot, kCurrentStream);
      *static_cast<void**>(out) = stream_argument.emplace(stream_handle(value));
      return;
    default: return pack_record(parameter, slot, out);
  }
}

// DLPack cannot tell an NPU from other devices, so Python reads such a tensor.
Exporter Frame::exporter_for(PyObject* value) const {
  const Exporter exporter = exporter_of(value);
  return plan_.target == Target::npu_host && exporter == Exporter::torch ? Exporter::unusual : exporter;
}

void* Frame::address_for(const Parameter& parameter, Slot& slot) {
  PyObject* value = unwrapped(slot.value);
  if (value == Py_None) return nullptr;
  if (Py_IS_TYPE(slot.value, &pointer_type)) return aligned(parameter, raw_address(value, slot));
  if (parameter.takes_text && PyUnicode_Check(value)) return text_address(value);
  if (parameter.takes_stream && value == current_stream_marker) {
    defer(slot, kCurrentStream);
    return nullptr;
  }
  const Exporter exporter = exporter_for(value);
  if (parameter.takes_stream && exporter == Exporter::stream) return stream_argument.emplace(stream_handle(value));
  // A c_void_p is the address itself, except for a T**, which is there to receive one.
  if (exporter == Exporter::handle &&
      ((parameter.accepts | parameter.doubtful) == kAnyDtype || !(parameter.accepts & bit(Dtype::address)))) {
    if (!parameter.takes_stream) refuse("type");
    return raw_address(value, slot);
  }
  Array array;
  if (!describe(value, exporter, array, slot.hold)) refuse("type");
  return admit(parameter, array, slot, value != slot.value);
}

void* Frame::raw_address(PyObject* value, Slot& slot) {
  const Exporter exporter = exporter_for(value);
  if (exporter == Exporter::integer && !PyBool_Check(value)) {
    void* address;
    pack_integer(Dtype::uint64, value, &address);
    return address;
  }
  Array array;
  if (!describe(value, exporter, array, slot.hold)) refuse("type");
  if (exporter == Exporter::handle) return *reinterpret_cast<void**>(array.data);
  if (array.memory != Memory::host && array.memory != Memory::foreign) note_origin(array, slot);
  if (array.memory == Memory::host && plan_.target == Target::kernel) defer(slot, kUnprotected);
  return array.data;
}

[[gnu::cold]] void Frame::warn_of_dtype(const Parameter& parameter, Dtype dtype) {
  const Untraced untraced;
  const Py_ssize_t index = &parameter - plan_.parameters.data();
  own(PyObject_CallFunction(imported("kilnjit.refusals", "warn_of_dtype").get(), "Ons", plan_.signature.get(), index,
                            name_of(dtype)));
  parameter.accepts |= parameter.doubtful;
}

void* Frame::admit(const Parameter& parameter, const Array& array, Slot& slot, bool any_strides) {
  if (parameter.doubtful & ~parameter.accepts & bit(array.dtype)) warn_of_dtype(parameter, array.dtype);
  if (!(parameter.accepts & bit(array.dtype))) refuse("dtype", own(PyUnicode_FromString(name_of(array.dtype))));
  if (array.count() == 0) return array.data;  // Nothing can be read or written, so nothing else matters.
  if (!any_strides && !array.contiguous()) refuse("strides");
  if (array.readonly && parameter.writes) refuse("readonly");
  if (!array.data) refuse("no_memory");
  if ((array.memory == Memory::npu) != (plan_.target == Target::npu_host) || array.memory == Memory::foreign) {
    refuse(plan_.target == Target::npu_host ? "not_npu" : "foreign");
  } else if (array.memory == Memory::host) {
    if (plan_.target == Target::kernel || plan_.target == Target::cuda_host) defer(slot, kHostMemory);
  } else if (array.memory == Memory::device && plan_.target == Target::host) {
    refuse("device_memory");
  } else {
    note_origin(array, slot);
  }
  return aligned(parameter, array.data);
}

void Frame::note_origin(const Array& array, Slot& slot) {
  note_device(array.device, array.framework);
  note_producer(array.framework, slot);
  if (array.memory == Memory::managed) defer(slot, kManaged);
}

void Frame::note_producer(Framework framework, Slot& slot) {
  if (framework == Framework::torch || framework == Framework::cupy) return;
  slot.framework = framework;
  defer(slot, kUnprotected);
  if (framework != Framework::jax) defer(slot, kUnordered);
}

void Frame::note_device(int array_device, Framework framework) {
  // Host code may well copy between devices. Its context is that of its first array.
  if (device < 0)
    device = array_device;
  else if (device != array_device && (plan_.target == Target::kernel || plan_.target == Target::npu_host))
    refuse("two_devices", own(Py_BuildValue("(ii)", array_device, device)));
  frameworks |= bit(framework);
}

void Frame::defer(Slot& slot, Pending pending) {
  slot.pending |= pending;
  pending_ |= pending;
}

void Frame::pack_tensor(const Parameter& parameter, Slot& slot, int64_t* out) {
  PyObject* value = Py_IS_TYPE(slot.value, &strided_type) ? unwrapped(slot.value) : slot.value;
  Array array;
  if (!describe(value, exporter_for(value), array, slot.hold)) refuse("type");
  if (static_cast<uint32_t>(array.ndim) != parameter.rank) refuse("rank", integer(array.ndim));
  void* address = admit(parameter, array, slot, true);
  // A Tensor of structs counts in structs, which the array's shape must do too.
  if (parameter.element_size && array.itemsize != parameter.element_size) refuse("itemsize", integer(array.itemsize));
  std::memcpy(out, &address, sizeof address);
  std::memcpy(out + 1, array.shape, parameter.rank * sizeof(int64_t));
  array.element_strides(out + 1 + parameter.rank);
}

void Frame::pack_record(const Parameter& parameter, Slot& slot, void* out) {
  const Exporter exporter = exporter_of(slot.value);
  Array array;
  if (exporter == Exporter::unusual || !describe(slot.value, exporter, array, slot.hold)) refuse("type");
  const bool bytes = parameter.accepts & bit(array.dtype) & (bit(Dtype::record) | bit(Dtype::uint8));
  const bool ctypes_array = exporter == Exporter::ctypes && array.ndim > 0 && parameter.accepts & bit(Dtype::uint8);
  if (!(bytes || ctypes_array) || array.memory != Memory::host || !array.contiguous()) refuse("type");
  const int64_t size = array.count() * array.itemsize;
  if (size != parameter.size) refuse("size", integer(size));
  std::memcpy(out, array.data, parameter.size);
}

void Frame::map_host_memory() {
  for (size_t i = 0; i < started_; ++i) {
    if (!(slots_[i].pending & kHostMemory)) continue;
    void*& address = *static_cast<void**>(arguments_[i]);
    // Without a driver nothing is pinned.
    if (!driver_usable()) refuse("host_memory", {}, static_cast<int>(i));
    const ContextScope context(device);
    address = device_address_of(address);
    if (!address) refuse("host_memory", {}, static_cast<int>(i));
    defer(slots_[i], kUnprotected);
  }
}

void Frame::note_pinned_memory() {
  for (size_t i = 0; i < started_; ++i)
    if ((slots_[i].pending & kHostMemory) && device_address_of(*static_cast<void**>(arguments_[i])))
      defer(slots_[i], kUnprotected);
}

void Frame::order_arrays_before(void* stream) {
  if (!has(kUnordered)) [[likely]]
    return;
  // A graph cannot wait for work from outside it, and a replay would not wait again.
  if (graph_being_captured(stream)) return;
  for (size_t i = 0; i < started_; ++i) {
    const Slot& slot = slots_[i];
    if (!(slot.pending & kUnordered)) continue;
    const bool is_map = Py_IS_TYPE(slot.value, &tensor_map_type);
    // describe() has just ordered a DLPack producer before the default stream.
    if (!stream && slot.framework == Framework::dlpack && !is_map && !is_bound_) continue;
    try {
      PyObject* array = is_map ? reinterpret_cast<TensorMapObject*>(slot.value)->array : unwrapped(slot.value);
      order_before(array, slot.framework, stream);
    } catch (Refusal& refusal) {
      refusal.index = static_cast<int>(i);
      throw;
    }
  }
}

void Frame::note_named_stream(void* stream) {
  on_other_stream_ = device >= 0 && !is_current_stream(stream, frameworks, device);
}

void Frame::retain_arrays(void* stream) {
  release_finished();
  if (!has(kUnprotected) && !on_other_stream_) [[likely]]
    return;
  Ref objects = own(PyList_New(0));
  const auto hold = [&](PyObject* object) {
    if (object && PyList_Append(objects.get(), object) < 0) throw PythonError{};
  };
  for (size_t i = 0; i < count_; ++i) {
    const Kind kind = plan_.parameters[i].kind;
    const bool is_array = kind == Kind::pointer || kind == Kind::tensor || kind == Kind::tensor_map;
    const bool is_unprotected = i < started_ && (slots_[i].pending & kUnprotected);
    if (!is_unprotected && !(is_array && on_other_stream_)) continue;
    hold(keepsake(unwrapped(slots_[i].value)).get());
    if (i < started_) hold(slots_[i].hold.owner);  // A DLPack producer may have exported a copy.
  }
  retain_until_done(std::move(objects), stream);
}

}  // namespace kilnjit
