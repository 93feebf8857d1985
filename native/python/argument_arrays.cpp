// The methods of Arguments that list a call's arrays, make the call's stream wait for them, and keep them alive.
#include "python/arguments.h"
#include "python/retention.h"
#include "python/stream.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

bool takes_array(const Parameter& parameter) {
  const Kind kind = parameter.kind;
  if (parameter.takes_description) return true;
  return kind == Kind::pointer || kind == Kind::tensor || kind == Kind::tensor_map || kind == Kind::span;
}

}  // namespace

Use Arguments::use_of(size_t index) const {
  const Parameter& parameter = plan_.parameters[index];
  if (!parameter.is_written) return Use::read;
  if (parameter.takes_description) return parameter.takes_read_only ? Use::unknown : Use::written;
  if (parameter.kind != Kind::tensor_map) return Use::written;
  // If a kilnjit.op made the tensor map, report only a read: the op knows about any write, and tells torch itself.
  return is_operators_map(values_[index]) ? Use::read : Use::unknown;
}

void Arguments::for_each_array(const ArrayVisitor& visit) const {
  for (size_t index = 0; index < count_; ++index) {
    PyObject* value = values_[index];
    const Parameter& parameter = plan_.parameters[index];
    if (value && parameter.kind == Kind::encoded && !PyBytes_CheckExact(value)) for_each_encoded_array(index, visit);
    if (value && takes_array(parameter)) visit(array_behind(value), index, use_of(index) != Use::read);
  }
}

// The elements of a container may point to arrays. See Encoded in kilnjit/_call/containers.py.
void Arguments::for_each_encoded_array(size_t index, const ArrayVisitor& visit) const {
  static PyObject* const name = intern("arrays");
  for (const Ref& pair : items_of(own(PyObject_GetAttr(values_[index], name)).get())) {
    visit(PyTuple_GET_ITEM(pair.get(), 0), index, PyTuple_GET_ITEM(pair.get(), 1) == Py_True);
  }
}

void Arguments::for_each_copy(const CopyVisitor& visit) const {
  static PyObject* const name = intern("copies");
  const auto number_in = [](const Ref& tuple, int position) {
    return static_cast<size_t>(as_integer(PyTuple_GET_ITEM(tuple.get(), position)));
  };
  for (size_t index = 0; index < plan_.argument_count; ++index) {
    PyObject* value = values_[index];
    if (!value || plan_.parameters[index].kind != Kind::encoded || PyBytes_CheckExact(value)) continue;
    for (const Ref& copy : items_of(own(PyObject_GetAttr(value, name)).get())) {
      char* start = PyBytes_AS_STRING(value) + number_in(copy, 1);
      visit(PyTuple_GET_ITEM(copy.get(), 0), index, {start, number_in(copy, 2)});
    }
  }
  if (!copied_fields_) return;
  for (const Ref& field : items_of(copied_fields_.get())) {
    const size_t index = number_in(field, 0);
    visit(PyTuple_GET_ITEM(field.get(), 1), index, {frame_.struct_bytes(index), plan_.parameters[index].size});
  }
}

void Arguments::order_arrays_before(void* stream) {
  if (!frame_.any_needs(Frame::kOrdering)) [[likely]]
    return;
  // Skip this during graph capture: a graph cannot wait for work outside the graph, and replays would not wait again.
  if (plan_.table.is_recording(stream)) return;
  for (size_t index = 0; index < count_; ++index) {
    if (!frame_.needs(index, Frame::kOrdering)) continue;
    const Framework producer = frame_.producer(index);
    // __dlpack__ makes the default stream wait for the array. If packing has just called __dlpack__, do not wait again.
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
  uses_other_stream_ =
      device >= 0 && plan_.table.has_framework_streams && !is_current_stream(stream, frame_.frameworks(), device);
}

void Arguments::retain_arrays(void* stream) {
  release_finished();
  if (!frame_.any_needs(Frame::kKeepingAlive) && !uses_other_stream_) [[likely]]
    return;
  Ref objects = own(PyList_New(0));
  for (size_t index = 0; index < count_; ++index) {
    if (!values_[index]) continue;
    const bool is_on_other_stream = uses_other_stream_ && takes_array(plan_.parameters[index]);
    if (!is_on_other_stream && !frame_.needs(index, Frame::kKeepingAlive)) continue;
    append(objects.get(), memory_owner(array_behind(values_[index])).get());
    if (is_tensor_map(values_[index])) append(objects.get(), values_[index]);  // A map may own a DLPack capsule.
    // A DLPack producer may have exported a copy of the array, and only the capsule keeps that copy alive.
    if (index < hold_count_ && holds_[index].owner) append(objects.get(), holds_[index].owner);
  }
  retain_until_done(plan_.table, std::move(objects), stream);
}

}  // namespace kilnjit
