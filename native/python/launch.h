// Reads the launch keywords, and launches a kernel from Python.
#pragma once

#include <optional>

#include "core/kernel.h"
#include "python/arguments.h"

namespace kilnjit {

struct LaunchKeywords {
  LaunchOptions options;
  std::optional<void*> stream;
  bool has_grid = false;
  bool has_block = false;

  // Returns false if `name` is not a launch keyword, and refuses a bad value.
  bool take(PyObject* name, PyObject* value);
  // Refuses a missing `grid` or `block`, and a grid that is not a multiple of the cluster size.
  void check() const;
};

void launch(PythonPlan& plan, Arguments& arguments, const LaunchKeywords& keywords);

}  // namespace kilnjit
