// Reads a call's launch keywords (grid=, block=, stream= and so on), and launches a kernel from Python.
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

  // Stores one keyword. Returns false if `name` is not a launch keyword. Throws a Refusal for a bad value.
  bool take(PyObject* name, PyObject* value);
  // Throws a Refusal if `grid` or `block` is missing, or if the grid is not a multiple of the cluster size.
  void check() const;
};

void launch(PythonPlan& plan, Arguments& arguments, const LaunchKeywords& keywords);

}  // namespace kilnjit
