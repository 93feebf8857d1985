// The array copying and zeroing that a kilnjit.Op does before and after its C++ function. A Step, the reusable call
// that Op.bind returns, repeats this work at each run.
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
  // Copies `contiguous` back to `original` if it was written. Takes the C++ function's result, and returns the Op's.
  PyObject* after(Ref result) const;
  int traverse(visitproc visit, void* arg) const;

  std::vector<Copy> copies;
  std::vector<Ref> zeroed;
  std::vector<Ref> written;  // torch is told that the call writes these, since autograd may have saved them.
  std::vector<Ref> watched;  // A Step refuses to run while one of these arguments needs a gradient.
  Ref outputs;               // An array, a tuple of arrays or None. If null, `after` returns the function's result.
};

}  // namespace kilnjit
