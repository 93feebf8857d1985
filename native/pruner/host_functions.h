// Finds the host functions that can have no effect on a unit's device code.
//
// Host code affects device code by instantiating a kernel, by defining a device lambda, or by being the only user of a
// private kernel or a device variable. The device compiler need not see the body of a function that can do none of
// these.
#pragma once

#include "pruner/symbol_table.h"

namespace kilnjit::pruner {

struct HostOnly {
  std::unordered_set<const Entry*> entries;  // The declarations that matter only if other code names them.
  bool has_library_functions = false;        // The libraries' host functions cannot affect device code.
  bool has_library_templates = false;        // Nor can their host templates.
};

HostOnly host_only_functions(const Unit& unit, const SymbolTable& table);

// Return the declarations that a binary of kernels needs only if other code names them: those without device code, and
// with `includes_device_functions`, all functions.
HostOnly needed_only_by_name(const Unit& unit, const SymbolTable& table, bool includes_device_functions);

}  // namespace kilnjit::pruner
