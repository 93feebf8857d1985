#include "python/bound_arrays.h"

#include <algorithm>
#include <cstring>

#include "core/overlap.h"

namespace kilnjit {
namespace {

bool has_only_copy_of_address(Call& call, size_t index) {
  const Frame& frame = call.arguments.frame();
  const Parameter& parameter = call.plan.parameters[index];
  if (parameter.kind == Kind::tensor_map || parameter.kind == Kind::encoded) return false;
  if (parameter.takes_description) return false;
  if (frame.needs(index, Frame::kHostMemory)) return false;  // The frame holds the mapped device address.
  return index < call.plan.argument_count || !frame.needs(parameter.owner, Frame::kDeviceCopy);
}

}  // namespace

BoundArrays::BoundArrays(Call& call) {
  call.arguments.for_each_copy([&](PyObject* array, size_t index, std::span<char> copy) {
    copies_.push_back(
        {Ref::borrow(array), Watch::of(array, exporter_of(array)), index, copy.data(), {copy.begin(), copy.end()}});
  });
  call.arguments.for_each_array([&](PyObject* array, size_t index, bool is_written) {
    std::optional<Watch> watch = Watch::of(array, exporter_for(array, call.plan.table));
    if (!watch) return;
    entries_.push_back({std::move(*watch), static_cast<int>(index), is_written, has_only_copy_of_address(call, index)});
  });
}

void BoundArrays::add_operand(PyObject* array) {
  is_operators_ = true;
  if (std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.watch.object() == array; })) return;
  try {
    std::optional<Watch> watch = Watch::of(array, exporter_of(array));
    if (watch) entries_.push_back({std::move(*watch), kNotPassed, false, true});
  } catch (const Refusal& refusal) {
    raise_refusal(Py_None, refusal, array);
  }
}

[[gnu::flatten]] void BoundArrays::refresh(Call* call) {
  for (Entry& entry : entries_) {
    if (!entry.watch.is_surely_unchanged()) [[unlikely]]
      follow(entry, call);
  }
  for (Copy& copy : copies_) copy_again(copy, *call);
}

[[gnu::noinline]] void BoundArrays::follow(Entry& entry, Call* call) {
  try {
    char* address = entry.watch.read_again();
    if (address != entry.watch.array().data) {
      const auto distance =
          reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(entry.watch.array().data);
      if (!entry.can_follow || distance % kept_alignment_ != 0) refuse_with_text("changed", "memory");
      if (is_operators_) refuse_new_overlap(entry, address);
      if (entry.index != kNotPassed) call->arguments.frame().pack_address(entry.index, address);
    } else if (exporter_of(entry.watch.object()) == Exporter::unusual) {
      return;  // This sort of array is re-read through Python at every run, so skip recording its state.
    }
    entry.watch.accept();
  } catch (Refusal& refusal) {
    refusal.index = entry.index;
    raise_refusal(entry.index == kNotPassed ? Py_None : call->plan.signature.get(), refusal, entry.watch.object());
  }
}

// Refuses a move that may change which arrays overlap, since the overlaps decided what Op.bind copies or zeroes.
void BoundArrays::refuse_new_overlap(const Entry& moved, char* address) const {
  Array array = moved.watch.array();
  array.data = address;
  for (const Entry& entry : entries_) {
    if (entry.watch.object() == moved.watch.object()) continue;
    Array other = entry.watch.array();
    if (other.element_count() == 0) continue;
    const bool did_overlap = may_overlap(moved.watch.array(), other);
    other.data = entry.watch.read_again();
    if (did_overlap || may_overlap(array, other)) refuse_with_text("changed", "memory");
  }
}

[[gnu::noinline]] void BoundArrays::copy_again(Copy& copy, Call& call) {
  PyObject* object = copy.array.get();
  try {
    if (copy.watch && !copy.watch->is_surely_unchanged()) {
      copy.watch->read_again();
      copy.watch->accept();
    }
    check_copy_of(object);
    ScopedHold hold;
    Array array;
    if (!read_array(object, exporter_of(object), array, hold)) refuse_with_text("changed", "type");
    const auto size = static_cast<size_t>(array.element_count() * array.itemsize);
    if (size != copy.elements.size()) refuse_with_text("changed", "shape or strides");
    if (size == 0 || std::memcmp(copy.elements.data(), array.data, size) == 0) return;

    // Refuse to update a field of a struct in device memory, since an earlier launch may still be reading that struct.
    const bool is_field = copy.index >= call.plan.argument_count;
    if (is_field && call.arguments.frame().needs(call.plan.parameters[copy.index].owner, Frame::kDeviceCopy)) {
      refuse_with_text("changed", "elements");
    }
    std::memcpy(copy.elements.data(), array.data, size);
    std::memcpy(copy.bytes, array.data, size);
  } catch (Refusal& refusal) {
    refusal.index = static_cast<int>(copy.index);
    raise_refusal(call.plan.signature.get(), refusal, object);
  }
}

bool BoundArrays::is_written(PyObject* array) const {
  return std::ranges::any_of(entries_,
                             [&](const Entry& entry) { return entry.is_written && entry.watch.object() == array; });
}

Ref BoundArrays::describe() const {
  Ref pairs = own(PyList_New(0));
  for (const Entry& entry : entries_) {
    append(pairs.get(), own(PyTuple_Pack(2, entry.watch.object(), entry.is_written ? Py_True : Py_False)).get());
  }
  return pairs;
}

Ref BoundArrays::describe_copies(Call& call) const {
  Ref copies = own(PyList_New(0));
  const char* start = static_cast<const char*>(call.arguments.frame().packed(0));
  for (const Copy& copy : copies_) {
    const Py_ssize_t offset = copy.bytes - start;
    append(copies.get(), own(Py_BuildValue("(Onn)", copy.array.get(), offset, std::ssize(copy.elements))).get());
  }
  return copies;
}

int BoundArrays::traverse(visitproc visit, void* arg) const {
  for (const Entry& entry : entries_) Py_VISIT(entry.watch.object());
  for (const Copy& copy : copies_) {
    Py_VISIT(copy.array.get());
    if (copy.watch) Py_VISIT(copy.watch->object());
  }
  return 0;
}

}  // namespace kilnjit
