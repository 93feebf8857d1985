// Records what becomes of each token of a unit.
#pragma once

#include <algorithm>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

enum class Fate : uint8_t {
  kDropped,
  kKept,
  kKeptAsUsed,            // The token starts a function, which the compiler is told to emit even if nothing calls it.
  kKeptAsInline,          // The token starts a virtual function, which was inline until it lost its body.
  kKeptAsExtern,          // The token starts an explicit instantiation, which is only to be declared.
  kBecomesNothing,        // The token goes, although its declaration stays.
  kEndsStub,              // The token is the closing brace of a stub. See stubs.h.
  kBecomesEmptyBody,      // The token opens the body of a device function, which the host compiler does not read.
  kBecomesSemicolon,      // The token opens the body of a function that is only to be declared.
  kBecomesPlaceholder,    // The token is the name of a dropped function. See completion.cpp.
  kBecomesEmptyVariable,  // The token is the name of a dropped constant. See completion.cpp.
  kBecomesEmptyDeviceVariable,
};

using Fates = std::vector<Fate>;

inline void keep_range(Fates& fates, Range range) {
  std::fill(fates.begin() + range.begin, fates.begin() + range.end, Fate::kKept);
}

}  // namespace kilnjit::pruner
