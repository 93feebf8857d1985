// Answers questions about a function, above all whether its body can be removed.
#pragma once

#include "pruner/declaration.h"

namespace kilnjit::pruner {

// Say whether the body can be removed safely, so that the worst result is an undefined symbol. It cannot if the
// compiler needs it to evaluate a constant or to deduce the return type.
bool can_lose_body(const Unit& unit, const Declaration& function);

// Say whether another object file can define the function. The caller rules out class templates and anonymous scopes.
bool can_be_compiled_apart(const Unit& unit, const Declaration& function, bool is_member);

// A function with an `auto` parameter is a template too.
bool is_template(const Unit& unit, const Declaration& declaration);

// Say whether the code may have a generic lambda, or a function with an `auto` parameter.
bool has_generic_lambda(const Unit& unit, Range code);

// Say whether a CUDA attribute, such as `__attribute__((device))`, appears anywhere in the range.
bool has_cuda_attribute(const Unit& unit, Range range);

bool runs_on_device(const Unit& unit, const Declaration& function);
bool runs_only_on_device(const Unit& unit, const Declaration& function);

// Return where to insert `inline` or an attribute in a function that is not a template.
Position first_specifier(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
