// A *support unit* defines inline functions that most extensions use, and is compiled once. Other units only declare
// those functions, and are linked with its object.
#pragma once

#include <string>
#include <unordered_set>

#include "pruner/uses.h"

namespace kilnjit::pruner {

// A Fingerprint is a hash of a function's text, and of the names of the classes and namespaces around it.
using Fingerprint = uint64_t;

Fingerprint fingerprint_of(const Unit& unit, const Outline& outline, const Declaration& function, Scope scope,
                           const EnclosingClass* enclosing);

struct Support {
  std::string name;
  std::unordered_set<Fingerprint> functions;
  std::unordered_set<std::string> macros;   // Its headers have tested or used these.
  std::unordered_set<std::string> headers;  // These are the paths of its headers, in quotes.
};

// Say whether the user's files could have made the libraries' text mean something else than in the support unit: by a
// macro, or by standing in for a header.
bool may_disagree_with(const Unit& unit, const Support& support);

}  // namespace kilnjit::pruner
