// The last step in choosing which code to keep. Adds whatever the kept code needs to be valid C++, such as namespaces.
#pragma once

#include "pruner/edits.h"
#include "pruner/worklist.h"

namespace kilnjit::pruner {

bool is_using_operator(const Declaration& declaration);

void complete(const Unit& unit, SymbolTable& table, const Worklist& worklist, bool is_host_code, Edits& edits);

}  // namespace kilnjit::pruner
