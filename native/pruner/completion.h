// Adds what the selected declarations need to form valid C++, such as the namespaces around them.
#pragma once

#include "pruner/fates.h"
#include "pruner/worklist.h"

namespace kilnjit::pruner {

bool is_using_operator(const Declaration& declaration);

// Return the namespaces that a using-declaration takes its name from.
Scopes sources_of(Outline& outline, const Entry& using_declaration);

void complete(const Unit& unit, Outline& outline, const Worklist& worklist, bool is_host_code, Fates& fates);

}  // namespace kilnjit::pruner
