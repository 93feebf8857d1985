// The launch keywords, and the launch of a packed frame.
#pragma once

#include "frame.h"

namespace kilnjit {

struct Launch {
  unsigned grid[3], block[3], cluster[3];
  unsigned shared_bytes = 0;
  void* stream = nullptr;
  bool has_grid = false, has_block = false, has_cluster = false, has_stream = false;
  bool cooperative = false, pdl = false;

  // False if `name` is not a launch keyword. Refuses a bad value.
  bool take_keyword(PyObject* name, PyObject* value);
  void validate() const;
};

// Loads the kernel into the context that a launch would use.
void preload(Plan& plan, const Frame& frame);

void launch(Plan& plan, Frame& frame, const Launch& options);

}  // namespace kilnjit
