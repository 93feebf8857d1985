// Picks the overload or template instance that matches a call's dtypes.
#pragma once

#include "python/python.h"

namespace kilnjit {

class Chooser {
 public:
  // `choose` is the function of that name in kilnjit/_api/deduction.py, with its first arguments bound.
  explicit Chooser(PyObject* choose) : choose_(Ref::borrow(choose)), choices_(own(PyDict_New())) {}

  // Takes the arguments of a vectorcall. Returns a Callable that lives as long as the chooser.
  PyObject* choose(PyObject* const* args, size_t count, PyObject* keyword_names);
  int traverse(visitproc visit, void* arg) const;

 private:
  Ref choose_;
  Ref choices_;  // Python is asked only once for each pattern of dtypes and keywords.
};

}  // namespace kilnjit
