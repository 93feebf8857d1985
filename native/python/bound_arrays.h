// Checks a step's arrays before each run. If one has moved, the step uses its new address or refuses to run.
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

  // Also watches an operator's array. The call itself may get only a copy of that array, or only its sizes.
  void add_operand(PyObject* array);

  // From now on, an array may move only by a multiple of this many bytes, since the code was chosen for its alignment.
  void keep_alignment(uintptr_t bytes) { kept_alignment_ = bytes; }

  // Updates the frame, or raises an ArgumentError if it cannot. `call` is null in a step that makes no call.
  void refresh(Call* call);

  // Says whether the call itself tells torch that it writes this array.
  bool is_written(PyObject* array) const;
  // Returns a list of (array, whether the call may write it).
  Ref describe() const;
  const CopiedArrays& copied() const { return copied_; }
  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr int kNotPassed = -1;

  struct Entry {
    Watch watch;
    int index;  // The position of the argument or field, or kNotPassed.
    bool is_written;
    bool can_follow;  // Only the frame holds the address, so it can be updated.
  };

  void follow(Entry& entry, Call* call);
  void refuse_new_overlap(const Entry& moved, char* address) const;

  std::vector<Entry> entries_;
  CopiedArrays copied_;
  bool is_operators_ = false;
  uintptr_t kept_alignment_ = 1;
};

}  // namespace kilnjit
