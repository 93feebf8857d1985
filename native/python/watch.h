// Detects changes to an array's address, shape or dtype after bind() has stored the array in a reusable call.
#pragma once

#include <optional>
#include <vector>

#include "core/torch_tensor.h"
#include "python/read_array.h"

namespace kilnjit {

class Watch {
 public:
  // Returns nothing if the object is not an array, or if its memory cannot move.
  static std::optional<Watch> of(PyObject* object, Exporter exporter);

  // A fast test. If it returns false, the array may still be unchanged, so call `read_again` to be sure.
  bool is_surely_unchanged() const;

  // Returns the array's current address. Throws a Refusal if anything but the address has changed.
  char* read_again() const;
  // Makes the array's current state the baseline for later comparisons.
  void accept();

  PyObject* object() const { return object_.get(); }
  // Describes the array as it was at the last `accept`.
  Array array() const;

 private:
  Watch(PyObject* object, Exporter exporter) : object_(Ref::borrow(object)), exporter_(exporter) {}

  bool has_same_numpy_array() const;
  bool has_same_numpy_owner() const;

  Ref object_;
  Exporter exporter_;
  torch::Fingerprint fingerprint_;
  Array array_{};
  std::vector<int64_t> layout_;  // The shape, and then the strides if the array has any.
  Ref numpy_dtype_;
  int numpy_flags_ = 0;
  // The base of a NumPy view. It is watched too, because resizing the base leaves the view with a dangling address.
  const NumpyArray* owner_ = nullptr;
  const char* owner_data_ = nullptr;
  int64_t owner_count_ = 0;
};

}  // namespace kilnjit
