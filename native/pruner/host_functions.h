// Finds the host functions that can have no effect on a unit's device code.
//
// Host code affects device code by instantiating a kernel, by defining a device lambda, or by being the only user of a
// private kernel or a device variable. The device compiler need not see the body of a function that can do none of
// these.
#pragma once

#include "pruner/outline.h"

namespace kilnjit::pruner {

struct HostOnly {
  std::unordered_set<const Entry*> entries;  // These are the user's. They matter only if other code names them.
  bool has_library_functions = false;        // The libraries' ordinary host functions do not matter.
  bool has_library_templates = false;        // Neither do their templates, which cannot lead back to a kernel.
};

HostOnly host_only_functions(const Unit& unit, const Outline& outline);

// Return the declarations that a binary of kernels needs only if other code names them. Those are the ones that have no
// device code in them, and with `includes_device_functions`, also every function.
HostOnly needed_only_by_name(const Unit& unit, const Outline& outline, bool includes_device_functions);

}  // namespace kilnjit::pruner
