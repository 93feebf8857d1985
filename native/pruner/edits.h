// The pruner drops unused library code from preprocessed C++. Its result is one Edit for each token of the input.
#pragma once

#include <algorithm>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

enum class Edit : uint8_t {
  kDrop,
  kKeep,
  kPrependUsed,    // Make the compiler emit this function even if nothing calls it.
  kPrependInline,  // Keep a virtual function inline when its body is removed, so that the vtable is still emitted.
  kPrependExtern,  // Turn an explicit instantiation into a declaration.
  kErase,          // Remove one token from a declaration that is kept.
  kCloseStub,      // Replace the closing brace of a class that is cut down to its constructors. See stubs.h.
  kToEmptyBody,    // Replace the opening brace of a device function with a dummy body, for the host compiler.
  kToSemicolon,    // Replace a function's opening brace with `;`, leaving only a declaration.
  // The next three replace the name of a dropped function or constant with a dummy declaration. See completion.cpp.
  kToPlaceholder,
  kToEmptyVariable,
  kToEmptyDeviceVariable,
};

using Edits = std::vector<Edit>;

inline void keep_range(Edits& edits, Range range) {
  std::fill(edits.begin() + range.begin, edits.begin() + range.end, Edit::kKeep);
}

// Apply the edits, and return preprocessed C++ in which each token keeps its original file and line.
// Write `__kilnjit_begin` and `__kilnjit_end` around what remains of each body in `marked`, which must be in order.
std::string write_unit(const Unit& unit, const Edits& edits, const std::vector<Range>& marked);

}  // namespace kilnjit::pruner
