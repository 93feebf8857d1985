// Selects the parts of a unit that the compiler must see.
//
// It goes through the unit twice, and each time follows names from the user's code into the libraries:
// 1. It guesses which functions are called. A wrong guess cannot change the program, because it only decides which
//    functions keep their bodies, and the linker reports a call to a function that has lost its body.
// 2. It keeps every declaration that look-up could find and that could then be chosen, whether it is called or not.
#pragma once

#include <map>
#include <set>
#include <string>

#include "pruner/fates.h"
#include "pruner/support.h"

namespace kilnjit::pruner {

// The Purpose says what the compiler will make of the unit, and so which of the user's bodies it need not see.
enum class Purpose {
  kPlain,
  kHostCode,    // The bodies of kernels and device functions are emptied.
  kDeviceCode,  // Host functions lose their bodies, unless they can affect device code.
  kKernels,     // Host functions lose their bodies unless device code reaches them, even if they instantiate a kernel.
  kNamedKernels,  // So do kernels and device functions that nothing reaches.
};

struct Request {
  Purpose purpose = Purpose::kPlain;
  std::set<std::string> kept_names;    // Whatever has one of these names is kept, in every scope and without gates.
  std::set<std::string> global_names;  // Code that is added later uses these names from the global namespace.
  bool keeps_all_bodies = false;       // Every function that is kept keeps its body.
  std::vector<Support> supports;

  // With any of these, the output is a support unit for the functions that it reaches in files whose paths contain one.
  std::set<std::string> supported_files;
  std::set<std::string> whole_files;  // All the functions in such files count as reached.
};

struct Selection {
  Fates fates;
  std::map<std::string, bool> usable_support;  // This says of each whether the output must be linked with it.
  std::set<Fingerprint> supported_functions;   // The output is a support unit that defines these.
};

Selection select(Unit& unit, const Request& request);

}  // namespace kilnjit::pruner
