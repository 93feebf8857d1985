// Writes the kept tokens as preprocessed C++, in which each token still has its own file and line.
#pragma once

#include <string>

#include "pruner/edits.h"

namespace kilnjit::pruner {

std::string write_unit(const Unit& unit, const Edits& edits);

}  // namespace kilnjit::pruner
