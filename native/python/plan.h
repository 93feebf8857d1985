// A Plan says how to check and pack one function's arguments. PythonPlan adds the Python objects that a call needs.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/kernel.h"
#include "core/plan.h"
#include "python/python.h"

namespace kilnjit {

// The fields of ParameterPlan in kilnjit/_call/plan.py that native/core does not need.
struct PythonParameter {
  Ref name;  // An interned string, or None.
  Ref convert;
  Ref write_back;
  Ref check_elements;
  Ref fitting_elements;      // A set of cache keys for the element types that have passed `check_elements`.
  mutable Ref last_fitting;  // The most recently matched key, which avoids most look-ups in the set.
  std::vector<uint32_t> fields;
  std::optional<std::string> default_bytes;
  Thunk default_thunk = nullptr;
  bool may_be_left_out = false;
};

struct PythonPlan : Plan {
  // `description` is a Plan of kilnjit/_call/plan.py, which documents these fields.
  explicit PythonPlan(PyObject* description);

  int traverse(visitproc visit, void* arg) const;

  Kernel kernel;                         // Unused for a host function.
  std::vector<PythonParameter> details;  // One for each of `parameters`.
  Ref signature;
  Ref platform;
  Ref status_error;
  Ref enter_device;
  Ref load_kernel;
  Ref wrap_result;
  Ref refine;
  Ref mirror;
  // The plan that this one replaced through `refine`. Kept because bound calls and other threads may still use it.
  std::unique_ptr<PythonPlan> replaced;
};

// Returns the DeviceTable that belongs to a Python Platform object (kilnjit/_devices/platform.py).
const DeviceTable& table_of(PyObject* platform);

}  // namespace kilnjit
