// Says how the memory of arrays overlaps. None of these functions takes an empty array.
#pragma once

#include "core/array.h"

namespace kilnjit {

bool is_same_view(const Array& a, const Array& b);

// Returns false only if the arrays surely share no byte. It is exact, unless their strides need a long search.
bool may_overlap(const Array& a, const Array& b);

// Says whether several indices may lead to one byte, as in a broadcast array or in sliding windows.
bool may_overlap_itself(const Array& array);

}  // namespace kilnjit
