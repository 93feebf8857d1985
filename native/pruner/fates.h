// Records what becomes of each token of a unit.
#pragma once

#include <algorithm>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

enum class Fate : uint8_t {
  kDropped,
  kKept,
  kKeptAsUsed,             // The token starts a function, which the compiler is told to emit even if nothing calls it.
  kBecomesSemicolon,       // The token opens the body of a function that is only to be declared.
  kBecomesPlaceholder,     // The token is the name of a dropped function. See completion.cpp.
  kBecomesUnusedVariable,  // The token is the name of a dropped device variable. See completion.cpp.
};

using Fates = std::vector<Fate>;

inline void keep_range(Fates& fates, Range range) {
  std::fill(fates.begin() + range.begin, fates.begin() + range.end, Fate::kKept);
}

}  // namespace kilnjit::pruner
