// Selects the parts of a unit that the compiler must see.
//
// It makes two passes. Each starts from the user's code and follows names into the libraries, like a linker's garbage
// collection:
// 1. Guess which functions are called. Only those keep their bodies. A wrong guess cannot change the program, because
//    the linker reports a call to a function without a body.
// 2. Keep every declaration that look-up could find and overload resolution could choose, whether it is called or not.
//
// symbol_table.h lists the declarations, uses.h finds the names in a piece of code, rules.h says which names keep which
// declarations, and worklist.h runs the search. policy.h decides about bodies.
#pragma once

#include <map>
#include <set>
#include <string>

#include "pruner/edits.h"
#include "pruner/support.h"

namespace kilnjit::pruner {

// What the output will be compiled to. That decides which of the user's function bodies are needed.
enum class Purpose {
  kPlain,
  kHostCode,    // The bodies of kernels and device functions are emptied.
  kDeviceCode,  // Host functions lose their bodies, unless they can affect device code.
  kKernels,     // Host functions lose their bodies unless device code reaches them, even if they instantiate a kernel.
  kNamedKernels,  // So do kernels and device functions that nothing reaches.
};

struct Options {
  Purpose purpose = Purpose::kPlain;
  std::set<std::string> kept_names;    // Keep everything that has one of these names, unconditionally.
  std::set<std::string> global_names;  // Code that is added later uses these names from the global namespace.
  bool keeps_all_bodies = false;       // Every function that is kept keeps its body.
  std::vector<Support> supports;

  // If not empty, write a support unit for the reachable functions in the files whose paths contain one of these.
  std::set<std::string> supported_files;
  std::set<std::string> whole_files;  // All the functions in such files count as reached.

  bool wants_only_kernels() const { return purpose == Purpose::kKernels || purpose == Purpose::kNamedKernels; }
};

struct Selection {
  Edits edits;
  std::map<std::string, bool> usable_support;  // For each usable support unit, whether the output needs it.
  std::set<Fingerprint> supported_functions;   // The functions that the output defines as a support unit.
};

Selection select(Unit& unit, const Options& options);

}  // namespace kilnjit::pruner
