// A *stub* is a class cut down to its bases and the declarations of its constructors.
//
// If no kept code has a value of a class, a stub is enough to resolve overloads that take the class as a parameter. As
// a safeguard, each stub gets a member with an undefined destructor, so code that does create a value fails to link.
#pragma once

#include "pruner/declaration.h"

namespace kilnjit::pruner {

bool can_be_stub(const Unit& unit, const Declaration& definition);

// Say whether a member is a constructor, or a using-declaration that inherits constructors.
bool gives_constructor(const Unit& unit, const Declaration& member);

// Say whether a member that the parser could not classify could be a constructor, or could inherit constructors.
bool may_hide_constructor(const Unit& unit, const Declaration& definition, const Declaration& member);

// Say whether the text only names types, without using their members or creating values.
bool only_names_types(const Unit& unit, Range text);

// Say whether a declaration's signature still compiles if its types are only forward-declared.
bool is_plain_signature(const Unit& unit, const Declaration& declaration);
bool is_plain_free_function(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
