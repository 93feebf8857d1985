#include "python/arguments.h"

#include <cstring>

#include "python/host_call.h"
#include "python/markers.h"
#include "python/numbers.h"
#include "python/refusal.h"
#include "python/stream.h"
#include "python/tensor_map.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

void* utf8_of(PyObject* string) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(string, &size);
  if (!text) refuse_with_exception("unreadable");
  if (std::strlen(text) != static_cast<size_t>(size)) refuse("nul");
  return const_cast<char*>(text);
}

// Says whether the parameter is a T**. If so, a c_void_p argument is passed by reference, so that the function can
// write an address into it. For any other parameter, the address that the c_void_p holds is passed.
bool receives_address(const Parameter& parameter) {
  return parameter.accepted_dtypes != kAnyDtype && parameter.accepts(Dtype::address);
}

}  // namespace

Arguments::Arguments(const PythonPlan& plan)
    : plan_(plan), count_(plan.slot_count), scratch_(count_ * (sizeof(PyObject*) + sizeof(Hold))), frame_(plan) {
  values_ = reinterpret_cast<PyObject**>(scratch_.data());
  holds_ = reinterpret_cast<Hold*>(values_ + count_);
  for (size_t index = plan.argument_count; index < count_; ++index) values_[index] = nullptr;
}

Arguments::~Arguments() {
  for (size_t index = 0; index < hold_count_; ++index) holds_[index].release();
  for (size_t index = plan_.argument_count; index < count_; ++index) Py_XDECREF(values_[index]);
}

PyObject* Arguments::value(int index) const {
  if (index < 0) return nullptr;
  if (refused_field_) return refused_field_.get();
  return static_cast<size_t>(index) < count_ ? values_[index] : nullptr;
}

int Arguments::traverse(visitproc visit, void* arg) const {
  for (size_t index = 0; index < hold_count_; ++index) {
    Py_VISIT(holds_[index].owner);
    Py_VISIT(holds_[index].buffer.obj);
  }
  for (size_t index = plan_.argument_count; index < count_; ++index) Py_VISIT(values_[index]);
  Py_VISIT(kept_.get());
  Py_VISIT(copied_fields_.get());
  return 0;
}

void Arguments::take_positional(PyObject* const* values, size_t count) {
  if (count > plan_.argument_count) refuse("too_many", {static_cast<int64_t>(count)});
  for (size_t index = 0; index < plan_.argument_count; ++index)
    values_[index] = index < count ? values[index] : nullptr;
}

void Arguments::take_keyword(PyObject* name, PyObject* value) {
  const size_t index = position_of(name, plan_.argument_count, [&](size_t i) { return plan_.details[i].name.get(); });
  if (index == plan_.argument_count) refuse_with_object("keyword", Ref::borrow(name));
  if (values_[index]) refuse_argument("twice", index);
  values_[index] = value;
}

// `flatten` forces try_pack_common to be inlined. The compiler would not inline it otherwise, as it has two callers.
[[gnu::flatten]] void Arguments::pack() {
  const size_t argument_count = plan_.argument_count;
  for (size_t index = 0; index < argument_count; ++index) {
    if (!values_[index] && !plan_.details[index].may_be_left_out) refuse_argument("missing", index);
  }
  size_t index = 0;
  try {
    for (; index < argument_count; ++index) {
      if (!values_[index] || !try_pack_common(index)) [[unlikely]]
        pack_any(index);
    }
  } catch (Refusal& refusal) {
    if (refusal.index < 0) refusal.index = static_cast<int>(index);  // A struct field sets its own index.
    throw;
  }
  if (count_ > argument_count && frame_.any_needs(Frame::kCurrentStream)) resolve_stream_fields();
}

// The fast path for small ints, None, tensor maps, and torch and NumPy arrays. Returns false if pack_any is needed.
bool Arguments::try_pack_common(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  PyObject* value = values_[index];
  if (parameter.kind == Kind::integer) return try_pack_small_integer(parameter.dtype, value, frame_.packed(index));
  if (parameter.kind == Kind::tensor_map && value != deferred_marker) {
    frame_.pack_tensor_map(index, checked_tensor_map(value));
    note_array(index, array_behind(value));
    return true;
  }
  if (parameter.kind != Kind::pointer && parameter.kind != Kind::tensor) return false;
  if (parameter.kind == Kind::pointer && has_last_numpy_type(value) && !parameter.takes_description) {
    const NumpyArray& source = numpy_array_in(value);
    const Element element = plain_numpy_element(source);
    if (element.size == 0 || !frame_.try_pack_plain_host_array(index, source.data, element.dtype, element.size)) {
      pack_numpy_pointer(index);
    }
    return true;
  }
  const Array* known = known_arrays_ && index < plan_.argument_count ? known_arrays_[index] : nullptr;
  if (known && try_pack_known_array(index, *known)) return true;
  if (parameter.kind == Kind::pointer && value == Py_None) {
    frame_.pack_address(index, nullptr);
    return true;
  }
  const bool is_marked_strided = Py_IS_TYPE(value, &strided_type);
  if (is_marked_strided) value = unwrapped(value);
  if (!has_last_torch_type(value)) return false;
  const bool allow_strides = is_marked_strided || parameter.kind == Kind::tensor;
  if (!frame_.try_pack_torch_tensor(index, torch_tensor_in(value), allow_strides)) return false;
  tensors_.add(value, index, parameter.is_written ? Use::written : Use::read);
  return true;
}

[[gnu::noinline, gnu::flatten]] void Arguments::pack_numpy_pointer(size_t index) {
  Array array;
  read_numpy(values_[index], array);
  check_elements(index, values_[index], array);
  frame_.pack_pointer(index, array, false);
}

[[gnu::noinline, gnu::flatten]] bool Arguments::try_pack_known_array(size_t index, const Array& array) {
  const Parameter& parameter = plan_.parameters[index];
  if (parameter.takes_description || plan_.table.device_type < 0) return false;
  // The next line rejects arrays that may have to outlive the call. Only pack_any keeps their DLPack capsules alive.
  if (array.is_on_host() ? !plan_.is_plain() : !has_current_stream(array.framework)) return false;
  PyObject* object = unwrapped(values_[index]);
  check_elements(index, object, array);
  if (parameter.kind == Kind::tensor) {
    frame_.pack_tensor(index, array);
  } else {
    frame_.pack_pointer(index, array, true);
  }
  if (!has_last_numpy_type(object) && is_torch_tensor(object)) tensors_.add_declared();
  return true;
}

// If an array passed by address is a torch tensor, records it for inform_torch's autograd checks.
[[gnu::noinline]] void Arguments::note_array(size_t index, PyObject* array) {
  if (is_torch_tensor(array)) tensors_.add(array, index, use_of(index));
}

[[gnu::noinline]] void Arguments::pack_any(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  if (values_[index] == deferred_marker) [[unlikely]] {
    values_[index] = nullptr;
    if (!plan_.details[index].may_be_left_out) return;
  }
  if (!values_[index] && parameter.kind != Kind::stream) return pack_default(index);
  if (parameter.has_fields && try_pack_struct(index)) return;
  switch (parameter.kind) {
    case Kind::pointer: return pack_pointer(index);
    case Kind::tensor: return pack_tensor(index);
    case Kind::stream: return pack_stream(index);
    case Kind::integer:
    case Kind::real:
    case Kind::complex: return pack_number(index, values_[index], frame_.packed(index));
    case Kind::span: return pack_span(index);
    case Kind::encoded: return pack_encoded(index);
    default: return pack_record(index);
  }
}

// A kernel's default argument is a constant. A host function's default is an expression, evaluated on each call.
void Arguments::pack_default(size_t index) {
  const PythonParameter& details = plan_.details[index];
  if (details.default_bytes) {
    std::memcpy(frame_.packed(index), details.default_bytes->data(), details.default_bytes->size());
  } else if (plan_.parameters[index].kind == Kind::encoded) {
    EncodedValue encoded;
    run_thunk(plan_, details.default_thunk, nullptr, &encoded);
    values_[index] = keep(take_bytes(encoded));
    frame_.pack_address(index, PyBytes_AS_STRING(values_[index]));
  } else {
    run_thunk(plan_, details.default_thunk, nullptr, frame_.packed(index));
  }
}

void Arguments::pack_number(size_t index, PyObject* value, void* out) {
  const Parameter& parameter = plan_.parameters[index];
  if (parameter.kind == Kind::real) return pack_real(parameter.dtype, value, out);
  if (parameter.kind == Kind::complex) return pack_complex(parameter.dtype, value, out);
  if (PyUnicode_Check(value)) value = converted(index, value);  // The string may name an enumerator.
  pack_integer(parameter.dtype, value, out);
}

PyObject* Arguments::converted(size_t index, PyObject* value) {
  const Ref& convert = plan_.details[index].convert;
  if (!convert) return value;
  const Untraced untraced;
  Ref result(PyObject_CallOneArg(convert.get(), value));
  if (!result) refuse_with_exception("unfit");
  return result.get() == value ? value : keep(std::move(result));
}

PyObject* Arguments::keep(Ref object) {
  if (!kept_) kept_ = own(PyList_New(0));
  append(kept_.get(), object.get());
  return object.get();
}

void Arguments::pack_span(size_t index) {
  PyObject* value = values_[index];
  if (exporter_for(value) == Exporter::unusual) value = values_[index] = converted(index, value);
  const Exporter exporter = exporter_for(value);
  const Array array = read_or_refuse(index, value, exporter);
  const Parameter& parameter = plan_.parameters[index];
  // A caller may have built the span itself, as a ctypes structure of an address and a count.
  const bool is_one_record = array.dtype == Dtype::record && array.ndim == 0;
  if (is_one_record && array.itemsize == parameter.size) return frame_.pack_record(index, array);
  check_elements(index, value, array);
  check_returned_struct(index, value, array);
  frame_.pack_span(index, array);
  note_array(index, value);
}

// Python encodes a std::string, a std::vector or similar as bytes. The function's generated C++ wrapper decodes them.
void Arguments::pack_encoded(size_t index) {
  values_[index] = converted(index, values_[index]);
  frame_.pack_address(index, PyBytes_AS_STRING(values_[index]));
  if (PyBytes_CheckExact(values_[index])) return;
  for_each_encoded_array(index, [&](PyObject* array, size_t, bool is_written) {
    if (is_torch_tensor(array)) tensors_.add(array, index, is_written ? Use::written : Use::read);
  });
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
  if (exporter == Exporter::integer || exporter == Exporter::unusual) {  // It may be a handle, a path or a callback.
    PyObject* replacement = converted(index, value);
    if (replacement != value) {
      if (index >= plan_.argument_count) Py_SETREF(values_[index], Py_NewRef(replacement));
      values_[index] = replacement;
      return pack_pointer(index);
    }
  }
  if (parameter.takes_stream && exporter == Exporter::stream) return frame_.pack_stream(index, stream_handle(value));
  if (exporter == Exporter::handle && !receives_address(parameter)) {
    // Only a void* parameter accepts an address not wrapped in kilnjit.pointer. Only a void* has `takes_stream` set.
    if (!parameter.takes_stream) refuse("type");
    return pack_raw_address(index, value);
  }
  Array array = read_or_refuse(index, value, exporter);
  if (parameter.takes_description && try_pack_description(index, value, exporter, array)) return;
  check_elements(index, value, array);
  check_returned_struct(index, value, array);
  if (!parameter.is_reference && is_ctypes_pointer(index, exporter)) {
    return frame_.pack_pointer_of_any_length(index, array, false);
  }
  frame_.pack_pointer(index, array, Py_IS_TYPE(given, &strided_type));
  note_array(index, value);
}

// Call read_or_refuse for the argument first, since that sets the `holds_[index].owner` that is read here.
bool Arguments::is_ctypes_pointer(size_t index, Exporter exporter) const {
  static PyObject* const name = intern("has_length");
  return exporter == Exporter::unusual && !is_true(own(PyObject_GetAttr(holds_[index].owner, name)).get());
}

// Packs a DLTensor for the array. Returns false if the value is already a DLTensor, which is packed as a struct.
bool Arguments::try_pack_description(size_t index, PyObject* value, Exporter exporter, Array& array) {
  if (array.dtype == Dtype::record || is_ctypes_pointer(index, exporter)) return false;
  if (PyBytes_Check(value) && PyBytes_GET_SIZE(value) == sizeof(dlpack::Tensor)) {
    array.dtype = Dtype::record;
    array.itemsize = sizeof(dlpack::Tensor);
    array.ndim = 0;
    return false;
  }
  const auto size = static_cast<Py_ssize_t>(Frame::description_size(array));
  PyObject* room = keep(own(PyBytes_FromStringAndSize(nullptr, size)));
  frame_.pack_description(index, array, PyBytes_AS_STRING(room));
  note_array(index, value);
  return true;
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
  note_array(index, value);
}

void Arguments::pack_tensor(size_t index) {
  PyObject* value = values_[index];
  if (Py_IS_TYPE(value, &strided_type)) value = unwrapped(value);
  const Array array = read_or_refuse(index, value, exporter_for(value));
  frame_.pack_tensor(index, array);
  check_elements(index, value, array);
  note_array(index, value);
}

void Arguments::pack_record(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  PyObject* value = parameter.takes_description ? unwrapped(values_[index]) : values_[index];
  const Exporter exporter = exporter_of(value);
  if (exporter == Exporter::unusual && !parameter.takes_description) refuse("type");
  Array array = read_or_refuse(index, value, exporter);
  if (parameter.takes_description && try_pack_description(index, value, exporter, array)) return;
  const bool is_bytes = array.dtype == Dtype::record || array.dtype == Dtype::uint8;
  // A ctypes array of any type counts as plain bytes.
  const bool is_ctypes_array = exporter == Exporter::ctypes && array.ndim > 0;
  const bool is_accepted =
      (is_bytes && parameter.accepts(array.dtype)) || (is_ctypes_array && parameter.accepts(Dtype::uint8));
  if (!is_accepted) refuse("type");
  check_copy_of(value);
  frame_.pack_record(index, array);
  check_elements(index, value, array);
  check_returned_struct(index, value, array);
}

void Arguments::pack_stream(size_t index) {
  PyObject* value = values_[index];
  if (!value || value == Py_None || value == current_stream_marker) return frame_.pack_current_stream(index);
  frame_.pack_stream(index, stream_handle(value));
}

Hold& Arguments::hold_for(size_t index) {
  for (; hold_count_ <= index; ++hold_count_) holds_[hold_count_].reset();
  return holds_[index];
}

Array Arguments::read_or_refuse(size_t index, PyObject* value, Exporter exporter) {
  Array array;
  if (!read_array(value, exporter, array, hold_for(index))) refuse("type");
  return array;
}

}  // namespace kilnjit
