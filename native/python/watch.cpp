#include "python/watch.h"

#include <algorithm>

#include "python/torch_api.h"

namespace kilnjit {
namespace {

// Says whether this sort of array can change address. A CuPy array never moves. An array cannot move while kilnjit
// holds its Py_buffer or DLPack capsule. The exception is a ctypes object, which can be resized even then.
bool can_move(Exporter exporter) {
  using enum Exporter;
  return exporter == torch || exporter == numpy || exporter == ctypes || exporter == unusual;
}

int64_t count_of(const NumpyArray& array) {
  int64_t count = 1;
  for (int axis = 0; axis < array.ndim; ++axis) count *= array.shape[axis];
  return count;
}

// An axis of one element may have any stride, and so may every axis of an empty array.
bool has_same_layout(const Array& before, const Array& now) {
  if (!std::equal(before.shape, before.shape + before.ndim, now.shape, now.shape + now.ndim)) return false;
  if (before.element_count() == 0) return true;
  if (!before.strides || !now.strides) return before.is_contiguous() && now.is_contiguous();
  for (int axis = 0; axis < before.ndim; ++axis) {
    if (before.shape[axis] > 1 && before.strides[axis] != now.strides[axis]) return false;
  }
  return true;
}

}  // namespace

std::optional<Watch> Watch::of(PyObject* object, Exporter exporter) {
  if (object == Py_None || PyUnicode_Check(object) || PyDict_Check(object) || PyTuple_Check(object)) return {};
  Watch watch(object, exporter);
  if (!can_move(watch.exporter_)) return {};
  watch.accept();
  if (watch.array_.itemsize == 0) return {};
  return watch;
}

void Watch::accept() {
  ScopedHold hold;
  Array now;
  if (!read_array(object(), exporter_, now, hold)) return;
  array_ = now;
  layout_.assign(now.shape, now.shape + now.ndim);
  if (now.strides) layout_.insert(layout_.end(), now.strides, now.strides + now.ndim);
  if (exporter_ == Exporter::torch) fingerprint_ = torch::Fingerprint(torch_tensor_in(object()));
  if (exporter_ != Exporter::numpy) return;
  const NumpyArray& source = numpy_array_in(object());
  numpy_dtype_ = Ref::borrow(reinterpret_cast<PyObject*>(source.descr));
  numpy_flags_ = source.flags;
  if (!source.base || exporter_of(source.base) != Exporter::numpy) return;
  owner_ = &numpy_array_in(source.base);
  owner_data_ = owner_->data;
  owner_count_ = count_of(*owner_);
}

Array Watch::array() const {
  Array array = array_;
  array.shape = layout_.data();
  if (array.strides) array.strides = layout_.data() + array.ndim;
  return array;
}

bool Watch::is_surely_unchanged() const {
  if (exporter_ == Exporter::torch) return fingerprint_.matches(torch_tensor_in(object()));
  return exporter_ == Exporter::numpy && has_same_numpy_array() && has_same_numpy_owner();
}

bool Watch::has_same_numpy_array() const {
  const NumpyArray& now = numpy_array_in(object());
  if (now.data != array_.data || now.ndim != array_.ndim || now.flags != numpy_flags_) return false;
  for (int axis = 0; axis < now.ndim; ++axis) {
    if (now.shape[axis] != layout_[axis] || now.strides[axis] != layout_[now.ndim + axis]) return false;
  }
  return reinterpret_cast<PyObject*>(now.descr) == numpy_dtype_.get();
}

bool Watch::has_same_numpy_owner() const {
  if (!owner_) return true;
  if (numpy_array_in(object()).base != &owner_->header) return false;
  return owner_->data == owner_data_ && count_of(*owner_) >= owner_count_;
}

[[gnu::cold]] char* Watch::read_again() const {
  const Array before = array();
  ScopedHold hold;
  Array now;
  if (!read_array(object(), exporter_, now, hold)) refuse_with_text("changed", "type");
  if (now.dtype != before.dtype || now.itemsize != before.itemsize) refuse_with_text("changed", "dtype");
  if (now.device_type != before.device_type || now.device != before.device) refuse_with_text("changed", "device");
  if (!has_same_layout(before, now)) refuse_with_text("changed", "shape or strides");
  if (now.readonly && !before.readonly) refuse_with_text("changed", "flags");
  if (exporter_ == Exporter::numpy) {
    if (!has_same_numpy_owner()) refuse("dangling");
    auto* dtype = reinterpret_cast<PyObject*>(numpy_array_in(object()).descr);
    if (!is_true(own(PyObject_RichCompare(dtype, numpy_dtype_.get(), Py_EQ)).get())) {
      refuse_with_text("changed", "dtype");
    }
  }
  return now.element_count() == 0 ? before.data : now.data;
}

}  // namespace kilnjit
