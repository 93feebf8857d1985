// Checks a step's arrays before each run. If one has moved, the step uses its new address or refuses to run. It
// also refreshes the copies that the step has made of arrays, for a std::vector or a struct's field.
#pragma once

#include <string>

#include "python/call.h"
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
  // Returns a list of (array, offset of its copy in the call's first argument, size).
  Ref describe_copies(Call& call) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  static constexpr int kNotPassed = -1;

  struct Entry {
    Watch watch;
    int index;  // The position of the argument or field, or kNotPassed.
    bool is_written;
    bool can_follow;  // Only the frame holds the address, so it can be updated.
  };

  struct Copy {
    Ref array;
    std::optional<Watch> watch;  // Empty if the array cannot change its shape or dtype.
    size_t index;                // The position of the argument or field.
    char* bytes;
    std::string elements;  // The bytes last copied. The function may have changed `bytes` since.
  };

  static void copy_again(Copy& copy, Call& call);
  void follow(Entry& entry, Call* call);
  void refuse_new_overlap(const Entry& moved, char* address) const;

  std::vector<Entry> entries_;
  std::vector<Copy> copies_;
  bool is_operators_ = false;
  uintptr_t kept_alignment_ = 1;
};

}  // namespace kilnjit
