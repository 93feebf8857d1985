// Checks the arrays of a kilnjit.Step (a reusable call made by bind()) before each run. If an array's address has
// changed, the step uses the new address or refuses to run. If bind() copied an array's elements into a std::vector or
// a struct's field, the elements are copied again.
#pragma once

#include <string>

#include "python/call.h"
#include "python/watch.h"

namespace kilnjit {

class BoundArrays {
 public:
  BoundArrays() = default;
  explicit BoundArrays(Call& call);

  // Also watches an argument of a kilnjit.Op, even if the C++ function receives only a copy of it, or only its sizes.
  void add_operand(PyObject* array);

  // From now on, lets an array move only by a multiple of `bytes`, since the kernel choice depended on alignment.
  void keep_alignment(uintptr_t bytes) { kept_alignment_ = bytes; }

  // Updates the addresses and copies in the call, or raises an ArgumentError. `call` is null if the step makes no call.
  void refresh(Call* call);

  // Says whether the call writes this array. If so, the call also increments the tensor's autograd version.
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
    bool can_follow;  // True if the address is stored only in the packed arguments, so a new one can replace it.
  };

  struct Copy {
    Ref array;
    std::optional<Watch> watch;  // Empty if the array cannot change its shape or dtype.
    size_t index;                // The position of the argument or field.
    char* bytes;
    std::string elements;  // The array's contents when last copied. The function may have changed `bytes` since.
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
