#include "python/arguments.h"

#include <cstring>

#include "core/driver.h"
#include "python/markers.h"
#include "python/numbers.h"
#include "python/refusal.h"
#include "python/retention.h"
#include "python/stream.h"
#include "python/tensor_map.h"
#include "python/torch_api.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

// Returns the string's UTF-8 bytes, which the string owns.
void* utf8_of(PyObject* string) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (!text) refuse_with_exception("unreadable");
  if (std::strlen(text) != static_cast<size_t>(size)) refuse("nul");
  return const_cast<char*>(text);
}

// Says whether the parameter is a T**. The function can then write an address into a c_void_p that is passed to it.
// For any other parameter, a c_void_p stands for the address that it holds.
bool receives_address(const Parameter& parameter) {
  return parameter.accepted_dtypes != kAnyDtype && parameter.accepts(Dtype::address);
}

bool takes_array(Kind kind) { return kind == Kind::pointer || kind == Kind::tensor || kind == Kind::tensor_map; }

}  // namespace

Arguments::Arguments(const PythonPlan& plan)
    : plan_(plan), count_(plan.parameters.size()), scratch_(count_ * (sizeof(PyObject*) + sizeof(Hold))), frame_(plan) {
  values_ = reinterpret_cast<PyObject**>(scratch_.data());
  holds_ = reinterpret_cast<Hold*>(values_ + count_);
}

Arguments::~Arguments() {
  for (size_t index = 0; index < hold_count_; ++index) holds_[index].release();
}

int Arguments::traverse(visitproc visit, void* arg) const {
  for (size_t index = 0; index < hold_count_; ++index) {
    Py_VISIT(holds_[index].owner);
    Py_VISIT(holds_[index].buffer.obj);
  }
  return 0;
}

void Arguments::take_positional(PyObject* const* values, size_t count) {
  if (count > count_) refuse("too_many", {static_cast<int64_t>(count)});
  for (size_t index = 0; index < count_; ++index) values_[index] = index < count ? values[index] : nullptr;
}

void Arguments::take_keyword(PyObject* name, PyObject* value) {
  const int index = find_parameter(name);
  if (index < 0) refuse_with_object("keyword", Ref::borrow(name));
  if (values_[index]) refuse_argument("twice", index);
  values_[index] = value;
}

int Arguments::find_parameter(PyObject* name) const {
  // A keyword that was written in source is interned, as the parameters' names are, so identity usually decides.
  for (size_t index = 0; index < count_; ++index) {
    if (plan_.names[index].get() == name) return static_cast<int>(index);
  }
  for (size_t index = 0; index < count_; ++index) {
    PyObject* own_name = plan_.names[index].get();
    if (own_name != Py_None && PyUnicode_Compare(own_name, name) == 0) return static_cast<int>(index);
  }
  return -1;
}

void Arguments::pack() {
  for (size_t index = 0; index < plan_.required_count; ++index) {
    if (!values_[index]) refuse_argument("missing", index);
  }
  size_t index = 0;
  try {
    for (; index < count_; ++index) {
      if (!try_pack_common(index)) [[unlikely]]
        pack_any(index);
    }
  } catch (Refusal& refusal) {
    refusal.index = static_cast<int>(index);
    throw;
  }
}

// This is the fast path for small ints, None, torch tensors and tensor maps. If it returns false, pack_any is used.
bool Arguments::try_pack_common(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  PyObject* value = values_[index];
  if (parameter.kind == Kind::integer) return try_pack_small_integer(parameter.dtype, value, frame_.packed(index));
  if (parameter.kind == Kind::tensor_map) {
    frame_.pack_tensor_map(index, checked_tensor_map(value));
    return true;
  }
  if (parameter.kind != Kind::pointer && parameter.kind != Kind::tensor) return false;
  if (parameter.kind == Kind::pointer && value == Py_None) {
    frame_.pack_address(index, nullptr);
    return true;
  }
  const bool is_marked_strided = Py_IS_TYPE(value, &strided_type);
  if (is_marked_strided) value = unwrapped(value);
  if (!has_last_torch_type(value)) return false;
  const bool allow_strides = is_marked_strided || parameter.kind == Kind::tensor;
  return frame_.try_pack_torch_tensor(index, torch_tensor_in(value), allow_strides);
}

[[gnu::noinline]] void Arguments::pack_any(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  switch (parameter.kind) {
    case Kind::pointer: return pack_pointer(index);
    case Kind::tensor: return pack_tensor(index);
    case Kind::stream: return pack_stream(index);
    case Kind::integer: return pack_integer(parameter.dtype, values_[index], frame_.packed(index));
    case Kind::real: return pack_real(parameter.dtype, values_[index], frame_.packed(index));
    case Kind::complex: return pack_complex(parameter.dtype, values_[index], frame_.packed(index));
    default: return pack_record(index);
  }
}

void Arguments::pack_pointer(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  PyObject* given = values_[index];
  PyObject* value = unwrapped(given);
  if (value == Py_None) return frame_.pack_address(index, nullptr);
  if (Py_IS_TYPE(given, &pointer_type)) return pack_raw_address(index, value);
  if (parameter.takes_text && PyUnicode_Check(value)) return frame_.pack_address(index, utf8_of(value));
  if (parameter.takes_stream && value == current_stream_marker) return frame_.pack_current_stream(index);

  const Exporter exporter = exporter_for(value);
  if (parameter.takes_stream && exporter == Exporter::stream) return frame_.pack_stream(index, stream_handle(value));
  if (exporter == Exporter::handle && !receives_address(parameter)) {
    // Only a void* takes a bare address without kilnjit.pointer. `takes_stream` is set for exactly those pointers.
    if (!parameter.takes_stream) refuse("type");
    return pack_raw_address(index, value);
  }
  const Array array = read_or_refuse(index, value, exporter);
  frame_.pack_pointer(index, array, Py_IS_TYPE(given, &strided_type));
  if (parameter.needs_warning(array.dtype)) warn_of_dtype(index, array.dtype);
}

void Arguments::pack_raw_address(size_t index, PyObject* value) {
  const Exporter exporter = exporter_for(value);
  if (exporter == Exporter::integer && !PyBool_Check(value)) {
    void* address;
    pack_integer(Dtype::uint64, value, &address);
    return frame_.pack_address(index, address);
  }
  const Array array = read_or_refuse(index, value, exporter);
  if (exporter == Exporter::handle) return frame_.pack_address(index, *reinterpret_cast<void**>(array.data));
  frame_.pack_address_of(index, array);
}

void Arguments::pack_tensor(size_t index) {
  PyObject* value = values_[index];
  if (Py_IS_TYPE(value, &strided_type)) value = unwrapped(value);
  const Array array = read_or_refuse(index, value, exporter_for(value));
  frame_.pack_tensor(index, array);
  if (plan_.parameters[index].needs_warning(array.dtype)) warn_of_dtype(index, array.dtype);
}

void Arguments::pack_record(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  const Exporter exporter = exporter_of(values_[index]);
  if (exporter == Exporter::unusual) refuse("type");
  const Array array = read_or_refuse(index, values_[index], exporter);
  const bool is_bytes = array.dtype == Dtype::record || array.dtype == Dtype::uint8;
  // A ctypes array of any type counts as plain bytes.
  const bool is_ctypes_array = exporter == Exporter::ctypes && array.ndim > 0;
  const bool is_accepted =
      (is_bytes && parameter.accepts(array.dtype)) || (is_ctypes_array && parameter.accepts(Dtype::uint8));
  if (!is_accepted) refuse("type");
  frame_.pack_record(index, array);
}

void Arguments::pack_stream(size_t index) {
  PyObject* value = values_[index];
  if (!value || value == Py_None || value == current_stream_marker) return frame_.pack_current_stream(index);
  frame_.pack_stream(index, stream_handle(value));
}

Exporter Arguments::exporter_for(PyObject* value) const {
  const Exporter exporter = exporter_of(value);
  // DLPack cannot tell an NPU from other devices, so Python code reads the tensors that go to an NPU function.
  if (plan_.target == Target::npu_host && exporter == Exporter::torch) return Exporter::unusual;
  return exporter;
}

Array Arguments::read_or_refuse(size_t index, PyObject* value, Exporter exporter) {
  for (; hold_count_ <= index; ++hold_count_) holds_[hold_count_].reset();
  Array array;
  if (!read_array(value, exporter, array, holds_[index])) refuse("type");
  return array;
}

[[gnu::cold]] void Arguments::warn_of_dtype(size_t index, Dtype dtype) {
  const Untraced untraced;
  const Ref warn = imported("kilnjit._call.refusals", "warn_of_dtype");
  own(PyObject_CallFunction(warn.get(), "Ons", plan_.signature.get(), static_cast<Py_ssize_t>(index), name_of(dtype)));
  plan_.parameters[index].stop_warning();
}

void Arguments::order_arrays_before(void* stream) {
  if (!frame_.any_needs(Frame::kOrdering)) [[likely]]
    return;
  // A graph cannot wait for work from outside it, and a replay of the graph would not wait again.
  if (graph_being_captured(stream)) return;
  for (size_t index = 0; index < count_; ++index) {
    if (!frame_.needs(index, Frame::kOrdering)) continue;
    const Framework producer = frame_.producer(index);
    // Reading a DLPack array makes the default stream wait for it. A tensor map's array was read earlier.
    const bool was_just_read = !is_bound_ && !is_tensor_map(values_[index]);
    if (!stream && producer == Framework::dlpack && was_just_read) continue;
    try {
      order_before(array_behind(values_[index]), producer, stream);
    } catch (Refusal& refusal) {
      refusal.index = static_cast<int>(index);
      throw;
    }
  }
}

void Arguments::note_named_stream(void* stream) {
  const int device = frame_.device();
  uses_other_stream_ = device >= 0 && !is_current_stream(stream, frame_.frameworks(), device);
}

void Arguments::retain_arrays(void* stream) {
  release_finished();
  if (!frame_.any_needs(Frame::kKeepingAlive) && !uses_other_stream_) [[likely]]
    return;
  Ref objects = own(PyList_New(0));
  for (size_t index = 0; index < count_; ++index) {
    const bool is_on_other_stream = uses_other_stream_ && takes_array(plan_.parameters[index].kind);
    if (!is_on_other_stream && !frame_.needs(index, Frame::kKeepingAlive)) continue;
    append(objects.get(), memory_owner(array_behind(values_[index])).get());
    // A DLPack producer may have exported a copy, which only its capsule keeps alive.
    if (index < hold_count_ && holds_[index].owner) append(objects.get(), holds_[index].owner);
  }
  retain_until_done(std::move(objects), stream);
}

}  // namespace kilnjit
