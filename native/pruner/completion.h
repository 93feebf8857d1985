// Adds what the selected declarations need to form valid C++, such as the namespaces around them.
#pragma once

#include "pruner/edits.h"
#include "pruner/worklist.h"

namespace kilnjit::pruner {

bool is_using_operator(const Declaration& declaration);

void complete(const Unit& unit, SymbolTable& table, const Worklist& worklist, bool is_host_code, Edits& edits);

}  // namespace kilnjit::pruner
