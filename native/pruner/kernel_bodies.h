// Finds the bodies of kernels, so that kilnjit can later leave out the kernels that it does not need.
#pragma once

#include <vector>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

// Return each kernel's body, with its braces, in order. A kernel whose declaration cannot be parsed is not listed.
std::vector<Range> kernel_bodies(const Unit& unit);

// Say whether the user's files declare a template of a `__device__` or `__constant__` variable that is not constexpr.
bool has_device_variable_template(const Unit& unit);

}  // namespace kilnjit::pruner
