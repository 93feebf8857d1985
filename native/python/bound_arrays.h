// Keeps a step's frame true to its arrays. At each run, it follows an array to new memory or refuses.
#pragma once

#include "python/call.h"
#include "python/copied_arrays.h"
#include "python/watch.h"

namespace kilnjit {

class BoundArrays {
 public:
  BoundArrays() = default;
  // Watches the arrays of a call that has been prepared.
  explicit BoundArrays(Call& call);

  // Also watches an operator's array, unless the call has it. The call may get a copy of it, or only its sizes.
  void add_operand(PyObject* array);

  // From now on, an array may move only by a multiple of this many bytes, since the code was chosen for its alignment.
  void keep_alignment(uintptr_t bytes) { kept_alignment_ = bytes; }

  // Raises an ArgumentError if the frame cannot be brought up to date. `call` is null in an idle step.
  void refresh(Call* call);

  // Says whether the call itself tells torch that it writes this array.
  bool is_written(PyObject* array) const;
  // Returns a list with each array, and whether the call may write it.
  Ref describe() const;
  const CopiedArrays& copied() const { return copied_; }
  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr int kNotPassed = -1;

  struct Entry {
    Watch watch;
    int index;  // The position of the argument or field, or kNotPassed.
    bool is_written;
    bool can_follow;  // The frame has the only copy of the address.
  };

  void follow(Entry& entry, Call* call);
  void refuse_new_overlap(const Entry& moved, char* address) const;

  std::vector<Entry> entries_;
  CopiedArrays copied_;
  bool is_operators_ = false;
  uintptr_t kept_alignment_ = 1;
};

}  // namespace kilnjit
