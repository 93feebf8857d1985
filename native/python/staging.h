// The copying and zeroing that an operator does around its C++ function. A kilnjit.Step repeats them at each run.
#pragma once

#include <vector>

#include "python/python.h"

namespace kilnjit {

struct Staging {
  // A strided array is passed as a contiguous copy.
  struct Copy {
    Ref original;
    Ref contiguous;
    bool is_written;
  };

  void before() const;
  void fill_copies() const;
  // Copies written arrays back to their originals. Takes the function's result, and returns the operator's result.
  PyObject* after(Ref result) const;
  int traverse(visitproc visit, void* arg) const;

  std::vector<Copy> copies;
  std::vector<Ref> zeroed;
  std::vector<Ref> written;  // The call writes these, and autograd may have saved them.
  std::vector<Ref> watched;  // A step refuses to run while one of these arguments needs a gradient.
  Ref outputs;               // An array, a tuple of arrays or None. If null, `after` returns the function's result.
};

}  // namespace kilnjit
