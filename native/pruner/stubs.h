// A *stub* is a class that has only its bases and the declarations of its constructors.
//
// That is all that overload resolution needs of a parameter's class, if no kept code has a value of it. Each stub gets
// a member whose destructor is defined nowhere, so the linker reports any code that makes such a value after all.
#pragma once

#include "pruner/declaration.h"

namespace kilnjit::pruner {

bool can_be_stub(const Unit& unit, const Declaration& definition);

// Say whether a member is a constructor, or a using-declaration that inherits constructors.
bool gives_constructor(const Unit& unit, const Declaration& member);

// Say whether a member of unknown form could be one of those.
bool may_hide_constructor(const Unit& unit, const Declaration& definition, const Declaration& member);

// Say whether some text only names types, and neither looks into them nor makes values of them.
bool only_names_types(const Unit& unit, Range text);

// Say whether a declaration, without any body, needs the types that it names only to be declared.
bool is_plain_signature(const Unit& unit, const Declaration& declaration);
bool is_plain_free_function(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
