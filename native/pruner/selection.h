// Selects the declarations that a unit's own code can reach.
#pragma once

#include <set>
#include <string>

#include "pruner/fates.h"

namespace kilnjit::pruner {

struct Request {
  std::set<std::string> kept_names;    // Whatever has one of these names is kept, in every scope and without gates.
  std::set<std::string> global_names;  // Code that is added later uses these names from the global namespace.
  bool uses_gates = true;              // gates.h says what they are.
  bool is_for_device = false;          // Host functions are dropped if they cannot affect device code.
  // The user's own host code is dropped too unless device code names it, along with the kernels that it instantiates.
  bool wants_only_kernels = false;
  bool wants_only_named =
      false;  // With that, kernels and device functions are dropped too unless kept code names them.

  // The ordinary functions of some libraries, such as pybind11, can be compiled once, in a *support unit*. Other units
  // keep only the declarations of those functions, and are linked with the support unit's object.
  std::set<std::string> support_names;  // These name outermost namespaces, or single functions.
  size_t support_bytes = 0;             // The support unit is made from this much of the start of the text.
  bool makes_support = false;           // The output is the support unit itself.
};

struct Selection {
  Fates fates;
  std::set<std::string> needed_support;  // These are the support names whose functions have been left out.
};

Selection select(Unit& unit, const Request& request);

}  // namespace kilnjit::pruner
