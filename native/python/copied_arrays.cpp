#include "python/copied_arrays.h"

#include <cstring>

namespace kilnjit {

CopiedArrays::CopiedArrays(Call& call) {
  call.arguments.for_each_copy([&](PyObject* array, size_t index, std::span<char> copy) {
    entries_.push_back(
        {Ref::borrow(array), Watch::of(array, exporter_of(array)), index, copy.data(), {copy.begin(), copy.end()}});
  });
}

[[gnu::noinline]] void CopiedArrays::refresh(Entry& entry, Call& call) {
  PyObject* object = entry.array.get();
  try {
    if (entry.watch && !entry.watch->is_surely_unchanged()) {
      entry.watch->read_again();
      entry.watch->accept();
    }
    check_copy_of(object);
    ScopedHold hold;
    Array array;
    if (!read_array(object, exporter_of(object), array, hold)) refuse_with_text("changed", "type");
    const auto size = static_cast<size_t>(array.element_count() * array.itemsize);
    if (size != entry.elements.size()) refuse_with_text("changed", "shape or strides");
    if (size == 0 || std::memcmp(entry.elements.data(), array.data, size) == 0) return;

    // An earlier launch may still be reading the struct's copy on the device.
    const bool is_field = entry.index >= call.plan.argument_count;
    if (is_field && call.arguments.frame().needs(call.plan.parameters[entry.index].owner, Frame::kDeviceCopy)) {
      refuse_with_text("changed", "elements");
    }
    std::memcpy(entry.elements.data(), array.data, size);
    std::memcpy(entry.copy, array.data, size);
  } catch (Refusal& refusal) {
    refusal.index = static_cast<int>(entry.index);
    raise_refusal(call.plan.signature.get(), refusal, object);
  }
}

Ref CopiedArrays::describe(Call& call) const {
  Ref copies = own(PyList_New(0));
  const char* start = static_cast<const char*>(call.arguments.frame().packed(0));
  for (const Entry& entry : entries_) {
    const Py_ssize_t offset = entry.copy - start;
    append(copies.get(), own(Py_BuildValue("(Onn)", entry.array.get(), offset, std::ssize(entry.elements))).get());
  }
  return copies;
}

int CopiedArrays::traverse(visitproc visit, void* arg) const {
  for (const Entry& entry : entries_) {
    Py_VISIT(entry.array.get());
    if (entry.watch) Py_VISIT(entry.watch->object());
  }
  return 0;
}

}  // namespace kilnjit
