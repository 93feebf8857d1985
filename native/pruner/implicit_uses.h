// Lists the symbols that are needed although no token of the code names them.
#pragma once

#include "pruner/uses.h"

namespace kilnjit::pruner {

// Return what the compiler looks up by itself, and what pragmas name.
std::vector<Symbol> implicit_uses(Unit& unit, const SymbolTable& table);

// Return the symbols that keep whatever has this name, in any namespace or class.
std::vector<Symbol> uses_in_every_scope(const SymbolTable& table, Word name);

}  // namespace kilnjit::pruner
