// Builds the core's Plan from its Python description, and keeps the Python objects that a call needs beside it.
#pragma once

#include <vector>

#include "core/kernel.h"
#include "core/plan.h"
#include "python/python.h"

namespace kilnjit {

struct PythonPlan : Plan {
  // `description` is a Plan of kilnjit/_call/plan.py, which documents these fields.
  explicit PythonPlan(PyObject* description);

  int traverse(visitproc visit, void* arg) const;

  Kernel kernel;           // A host function's plan never uses it.
  std::vector<Ref> names;  // Each parameter has an interned string here, or None.
  Ref signature;
  Ref status_error;
  Ref enter_device;
  Ref load_kernel;
};

const char* name_of(Target target);

}  // namespace kilnjit
