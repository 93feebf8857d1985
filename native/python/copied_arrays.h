// Before each run, refreshes the copies that a step has made of arrays, for a std::vector or a struct's field.
#pragma once

#include <string>

#include "python/call.h"
#include "python/watch.h"

namespace kilnjit {

class CopiedArrays {
 public:
  CopiedArrays() = default;
  // Finds the copies in a bound call that has been prepared.
  explicit CopiedArrays(Call& call);

  // Copies each array again if its elements have changed. Raises an ArgumentError if that cannot be done.
  void refresh(Call* call) {
    for (Entry& entry : entries_) refresh(entry, *call);
  }

  // Returns a list of (array, offset of its copy in the call's first argument, size).
  Ref describe(Call& call) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  struct Entry {
    Ref array;
    std::optional<Watch> watch;  // Empty if the array cannot change its shape or dtype.
    size_t index;                // The position of the argument or field.
    char* copy;
    std::string elements;  // The bytes last copied. The function may have changed `copy` since.
  };

  static void refresh(Entry& entry, Call& call);

  std::vector<Entry> entries_;
};

}  // namespace kilnjit
