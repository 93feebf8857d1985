// Lists the symbols that must be kept although no token of the code names them.
#pragma once

#include "pruner/uses.h"

namespace kilnjit::pruner {

// Return the symbols that are used without appearing as tokens: the compiler's implicit look-ups, and names in pragmas.
std::vector<Symbol> implicit_uses(Unit& unit, const SymbolTable& table);

// Return the symbols to mark as needed in order to keep every declaration of `name`, in any namespace or class.
std::vector<Symbol> uses_in_every_scope(const SymbolTable& table, Word name);

}  // namespace kilnjit::pruner
