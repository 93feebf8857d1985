// A *support unit* defines inline functions that most extensions use, and is compiled once. Other units only declare
// those functions, and are linked with its object.
#pragma once

#include <string>
#include <unordered_set>

#include "pruner/uses.h"

namespace kilnjit::pruner {

// A Fingerprint is a hash of a function's text, and of the names of the classes and namespaces around it.
using Fingerprint = uint64_t;

Fingerprint fingerprint_of(const Unit& unit, const SymbolTable& table, const Declaration& function, Scope scope,
                           const EnclosingClass* enclosing);

struct Support {
  std::string name;
  std::unordered_set<Fingerprint> functions;
  std::unordered_set<std::string> macros;   // The macros that its headers test or use.
  std::unordered_set<std::string> headers;  // The paths of its headers, in quotes.
};

// Say whether the libraries' code may differ from the support unit's, because the user defines a macro that it uses or
// replaces one of its headers.
bool may_disagree_with(const Unit& unit, const Support& support);

}  // namespace kilnjit::pruner
