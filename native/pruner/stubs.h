// A *stub* is a class that is cut down to its bases and the declarations of its constructors.
//
// Overload resolution needs no more of a parameter's class, as long as no kept code has a value of it. In case some
// code does, each stub gets a member whose destructor is never defined, so that linking fails.
#pragma once

#include "pruner/declaration.h"

namespace kilnjit::pruner {

bool can_be_stub(const Unit& unit, const Declaration& definition);

// Say whether a member is a constructor, or a using-declaration that inherits constructors.
bool gives_constructor(const Unit& unit, const Declaration& member);

// Say whether a member of unknown form could be one of those.
bool may_hide_constructor(const Unit& unit, const Declaration& definition, const Declaration& member);

// Say whether the text only names types, without using their members or making values of them.
bool only_names_types(const Unit& unit, Range text);

// Say whether forward declarations of its types are enough for a declaration's signature.
bool is_plain_signature(const Unit& unit, const Declaration& declaration);
bool is_plain_free_function(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
