// Selects the parts of a translation unit that the compiler must see.
//
// There are two passes. Each starts from the user's code and follows names into the libraries, like a linker's
// garbage collection:
// 1. Guess which functions are called. Only those keep their bodies. A wrong guess cannot silently change the program:
//    the linker reports a call to a function without a body.
// 2. Keep every declaration that name look-up could find and overload resolution could choose, even if it is uncalled.
//
// symbol_table.h lists the declarations, uses.h finds the names in a piece of code, rules.h says which names keep which
// declarations, and worklist.h tracks the rules. policy.h decides which function bodies to keep.
#pragma once

#include <map>
#include <set>
#include <string>

#include "pruner/edits.h"
#include "pruner/support.h"

namespace kilnjit::pruner {

// What the output will be compiled to. The purpose decides which of the user's function bodies are needed.
enum class Purpose {
  kPlain,
  kHostCode,      // Empty the bodies of kernels and device functions.
  kDeviceCode,    // Remove the bodies of host functions that cannot affect device code.
  kKernels,       // Remove every host body that device code does not use, even a body that instantiates a kernel.
  kNamedKernels,  // Like kKernels, but also remove the bodies of unreferenced kernels and device functions.
};

struct Options {
  Purpose purpose = Purpose::kPlain;
  std::set<std::string> kept_names;    // Always keep every declaration with one of these names.
  std::set<std::string> global_names;  // Global names to keep, for code that is added after pruning.
  bool keeps_all_bodies = false;       // Never remove the body of a kept function.
  std::vector<Support> supports;

  // Path substrings. If any are given, the output is a *support unit*: a translation unit that is compiled once and
  // shared (support.h). It defines the reachable functions of the matching files.
  std::set<std::string> supported_files;
  std::set<std::string> whole_files;  // Path substrings. Treat every function in a matching file as reachable.

  bool wants_only_kernels() const { return purpose == Purpose::kKernels || purpose == Purpose::kNamedKernels; }
};

struct Selection {
  Edits edits;
  std::map<std::string, bool> usable_support;  // For each usable support unit, whether the output must link with it.
  std::set<Fingerprint> supported_functions;   // If the output is a support unit: the functions it defines.
};

Selection select(Unit& unit, const Options& options);

}  // namespace kilnjit::pruner
