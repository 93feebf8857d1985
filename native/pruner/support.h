// A *support unit* is a shared translation unit, compiled once, that defines the inline functions most torch extensions
// use. An extension only declares those functions, and links with the support unit's object file.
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
  std::unordered_set<std::string> macros;   // The macros that the support unit's headers test or use.
  std::unordered_set<std::string> headers;  // The paths of those headers, in quotes.
};

// Say whether `unit` may see different library code than the support unit did. That happens if the user defines a macro
// that the libraries use, or replaces one of their headers.
bool may_disagree_with(const Unit& unit, const Support& support);

}  // namespace kilnjit::pruner
