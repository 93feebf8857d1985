// Says what may be done with a function's body.
#pragma once

#include "pruner/declaration.h"

namespace kilnjit::pruner {

// Say whether code that compiles without the body means the same as with it, and would lack a symbol if it called the
// function. That does not hold if the body gives a constant or the result's type.
bool can_lose_body(const Unit& unit, const Declaration& function);

// Say whether another object file can supply the function, provided that it is in no template or anonymous namespace.
bool can_be_compiled_apart(const Unit& unit, const Declaration& function, bool is_member);

// A function with an `auto` parameter is a template too.
bool is_template(const Unit& unit, const Declaration& declaration);

// Say whether the code could have a lambda or a function that is a template without the keyword.
bool has_generic_lambda(const Unit& unit, Range code);

// Say whether a CUDA attribute, such as `__attribute__((device))`, stands anywhere in the range.
bool has_cuda_attribute(const Unit& unit, Range range);

bool runs_on_device(const Unit& unit, const Declaration& function);
bool runs_only_on_device(const Unit& unit, const Declaration& function);

// Return the position before which `inline` or an attribute can be added to a function that is no template.
Position first_specifier(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
