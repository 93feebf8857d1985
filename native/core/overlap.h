// Says how the memory of arrays overlaps. None of these functions takes an empty array.
#pragma once

#include "core/array.h"

namespace kilnjit {

bool is_same_view(const Array& a, const Array& b);

// Returns false only if the arrays surely share no byte. It recognises different columns of one matrix.
bool may_overlap(const Array& a, const Array& b);

// Says whether several indices lead to one element, as in a broadcast array.
bool repeats_elements(const Array& array);

}  // namespace kilnjit
