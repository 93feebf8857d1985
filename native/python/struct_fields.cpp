// Packs a struct that is passed as a dict of fields, or as a tuple of fields in declaration order. A C array is treated
// as a struct whose fields have no names.
#include <cstring>

#include "core/numbers.h"
#include "python/arguments.h"
#include "python/host_call.h"
#include "python/markers.h"
#include "python/numbers.h"

namespace kilnjit {
namespace {

void check_fits_bits(const Parameter& field, long long number) {
  if (field.bit_size == 64) return;
  const bool is_signed = name_of(field.dtype)[0] == 'i';
  const long long high = static_cast<long long>((1ull << (field.bit_size - is_signed)) - 1);
  const long long low = is_signed ? -high - 1 : 0;
  if (number < low || number > high) refuse("bits", {low, high});
}

}  // namespace

// Returns false if the argument is not a dict, tuple or list of fields. The argument may then be bytes or an array.
bool Arguments::try_pack_struct(size_t index) {
  const Parameter& parameter = plan_.parameters[index];
  const bool is_pointer = parameter.kind == Kind::pointer;
  PyObject* value = values_[index];
  if (is_container(value) || !is_pointer) value = converted(index, value);
  if (!is_container(value)) return false;

  char* bytes = frame_.struct_bytes(index);
  const size_t size = is_pointer ? parameter.element_size : parameter.size;
  std::memset(bytes, 0, size);
  pack_fields(index, value);
  if (is_pointer) frame_.pack_struct_address(index);
  if (plan_.details[index].write_back) {
    if (!written_structs_) written_structs_ = own(PyList_New(0));
    append(written_structs_.get(), struct_snapshot(index).get());
  }
  return true;
}

void Arguments::pack_fields(size_t index, PyObject* value) {
  if (PyDict_Check(value)) return pack_fields_by_name(index, value);
  pack_fields_in_order(index, value);
}

void Arguments::pack_fields_by_name(size_t index, PyObject* dict) {
  const std::vector<uint32_t>& fields = plan_.details[index].fields;
  const Py_ssize_t given_count = PyDict_GET_SIZE(dict);
  Py_ssize_t used_count = 0;
  Py_ssize_t position = 0;
  bool is_in_order = true;
  int missing = -1;
  for (const uint32_t field : fields) {
    PyObject* name = plan_.details[field].name.get();
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    // Most dicts list the fields in order, with interned keys. Iterating over the dict is then faster than look-ups.
    is_in_order = is_in_order && PyDict_Next(dict, &position, &key, &value) && key == name;
    if (!is_in_order) {
      value = PyDict_GetItemWithError(dict, name);
      if (!value && PyErr_Occurred()) throw PythonError{};
    }
    if (name == Py_None) refuse("type");  // A C array cannot be given as a dict.
    if (value) {
      ++used_count;
      pack_field(field, value);
    } else if (plan_.details[field].may_be_left_out) {
      pack_initializer(field);
    } else if (missing < 0) {
      missing = static_cast<int>(field);
    }
  }
  // Report unknown keys before missing fields, since a misspelt key causes both errors.
  if (used_count != given_count) refuse("field_names");
  if (missing >= 0) refuse_argument("missing", missing);
}

void Arguments::pack_fields_in_order(size_t index, PyObject* sequence) {
  const std::vector<uint32_t>& fields = plan_.details[index].fields;
  // Convert a list to a tuple, so that the items cannot change while they are read. A tuple is used as it is.
  const Ref items = own(PySequence_Tuple(sequence));
  const auto given_count = static_cast<size_t>(PyTuple_GET_SIZE(items.get()));
  const bool is_array = !fields.empty() && plan_.details[fields[0]].name.get() == Py_None;
  if (given_count > fields.size() || (is_array && given_count < fields.size())) {
    refuse("field_count", {static_cast<int64_t>(fields.size()), static_cast<int64_t>(given_count)});
  }
  // Pack a named tuple by name, since its field order could differ from the struct's.
  if (!PyTuple_CheckExact(sequence) && !is_array && PyObject_HasAttrString(sequence, "_asdict")) {
    return pack_fields_by_name(index, own(PyObject_CallMethod(sequence, "_asdict", nullptr)).get());
  }
  for (size_t position = 0; position < fields.size(); ++position) {
    const uint32_t field = fields[position];
    if (position < given_count) {
      pack_field(field, PyTuple_GET_ITEM(items.get(), position));
    } else if (plan_.details[field].may_be_left_out) {
      pack_initializer(field);
    } else {
      refuse_argument("missing", field);
    }
  }
}

void Arguments::pack_field(size_t index, PyObject* value) {
  // Hold a reference: reading the value can run Python code, which could remove the value from its dict.
  Ref owned = Ref::borrow(value);
  try {
    if (index < count_) {
      Py_XSETREF(values_[index], Py_NewRef(value));
      if (!try_pack_common(index)) pack_any(index);
    } else if (plan_.parameters[index].kind != Kind::record) {
      pack_number_field(index, value);
    } else {
      value = converted(index, value);
      if (plan_.parameters[index].has_fields && is_container(value)) return pack_fields(index, value);
      pack_whole_field(index, value);
    }
  } catch (Refusal& refusal) {
    if (refusal.index < 0) {
      refusal.index = static_cast<int>(index);
      refused_field_ = std::move(owned);
    }
    throw;
  }
}

void Arguments::pack_number_field(size_t index, PyObject* value) {
  const Parameter& field = plan_.parameters[index];
  // Pack into a temporary buffer, because an integer is always stored as 8 bytes and would overwrite the next field.
  alignas(16) char number[16] = {};
  const bool is_packed = field.kind == Kind::integer && try_pack_small_integer(field.dtype, value, number);
  if (!is_packed) pack_number(index, value, number);
  char* out = frame_.struct_bytes(index);
  if (field.bit_size > 0) {
    check_fits_bits(field, fetch<long long>(number));
    store_bits(out, field.bit_offset, field.bit_size, fetch<unsigned long long>(number));
  } else if (field.size == 4) {  // A memcpy of a constant size is inlined, and most fields have 4 or 8 bytes.
    std::memcpy(out, number, 4);
  } else if (field.size == 8) {
    std::memcpy(out, number, 8);
  } else {
    std::memcpy(out, number, field.size);
  }
}

// Packs a struct or C array field by copying all of its bytes from `value`, a buffer or an array.
void Arguments::pack_whole_field(size_t index, PyObject* value) {
  const Parameter& field = plan_.parameters[index];
  const Exporter exporter = exporter_of(value);
  ScopedHold hold;
  Array array;
  const bool may_be_array = exporter != Exporter::unusual || is_torch_tensor(value);
  if (!may_be_array || !read_array(value, exporter, array, hold)) refuse("type");
  if (!array.is_on_host() || !field.accepts(array.dtype)) refuse("type");
  if (!array.is_contiguous()) refuse("strides");
  const int64_t size = array.element_count() * array.itemsize;
  if (size != field.size) refuse("size", {size});
  check_elements(index, value, array);
  check_returned_struct(index, value, array);
  check_copy_of(value);
  std::memcpy(frame_.struct_bytes(index), array.data, field.size);
  if (!is_bound_ || array.ndim == 0 || PyBytes_Check(value)) return;
  if (!copied_fields_) copied_fields_ = own(PyList_New(0));
  append(copied_fields_.get(), own(Py_BuildValue("(nO)", static_cast<Py_ssize_t>(index), value)).get());
}

void Arguments::pack_initializer(size_t index) {
  const Parameter& field = plan_.parameters[index];
  const std::string& bytes = *plan_.details[index].default_bytes;
  if (field.bit_size > 0 && !bytes.empty()) {
    store_bits(frame_.struct_bytes(index), field.bit_offset, field.bit_size, fetch<unsigned long long>(bytes.data()));
  } else {
    std::memcpy(frame_.struct_bytes(index), bytes.data(), bytes.size());
  }
}

[[gnu::noinline]] void Arguments::renew_struct_bytes() {
  if (frame_.any_needs(Frame::kCurrentStream)) resolve_stream_fields();
  if (!written_structs_) return;
  for (Py_ssize_t position = 0; position < PyList_GET_SIZE(written_structs_.get()); ++position) {
    PyObject* index = PyTuple_GET_ITEM(PyList_GET_ITEM(written_structs_.get(), position), 0);
    PyList_SetItem(written_structs_.get(), position, struct_snapshot(static_cast<size_t>(as_integer(index))).release());
  }
}

Ref Arguments::struct_snapshot(size_t index) const {
  const Py_ssize_t size = plan_.parameters[index].element_size;
  return own(Py_BuildValue("(ny#)", static_cast<Py_ssize_t>(index), frame_.struct_bytes(index), size));
}

[[gnu::cold]] void Arguments::resolve_stream_fields() {
  for (size_t index = plan_.argument_count; index < count_; ++index) {
    if (!frame_.needs(index, Frame::kCurrentStream)) continue;
    frame_.pack_stream(index, current_stream_of(plan_, frame_));
    // The caller may have passed None, which kilnjit.capture would save as a null pointer, so store the marker instead.
    Py_XSETREF(values_[index], Py_NewRef(current_stream_marker));
  }
}

[[gnu::cold]] void Arguments::copy_structs_to_device() {
  const Untraced untraced;
  for (size_t index = 0; index < plan_.argument_count; ++index) {
    if (!frame_.needs(index, Frame::kDeviceCopy)) continue;
    const Py_ssize_t size = plan_.parameters[index].element_size;
    Ref copy = own(PyObject_CallMethod(plan_.platform.get(), "copy_struct", "y#i", frame_.struct_bytes(index), size,
                                       frame_.device()));
    frame_.pack_address(index, as_address(attribute(copy.get(), "address").get()));
    hold_for(index).owner = copy.release();
  }
}

void Arguments::write_structs_back() const {
  if (!written_structs_) [[likely]]
    return;
  const Untraced untraced;
  for (const Ref& item : items_of(written_structs_.get())) {
    const auto index = static_cast<size_t>(as_integer(PyTuple_GET_ITEM(item.get(), 0)));
    PyObject* before = PyTuple_GET_ITEM(item.get(), 1);
    const Ref after = own(PyBytes_FromStringAndSize(frame_.struct_bytes(index), PyBytes_GET_SIZE(before)));
    PyObject* write_back = plan_.details[index].write_back.get();
    own(PyObject_CallFunctionObjArgs(write_back, values_[index], before, after.get(), nullptr));
  }
}

}  // namespace kilnjit
