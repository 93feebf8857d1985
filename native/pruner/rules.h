// Builds the rules that say when the pruner must keep a library's declaration, rather than drop it as unused.
//
// In general, a declaration is kept if kept code uses a name whose look-up could find the declaration. So all overloads
// of a function are kept together, as are all specializations of a template. required_types.h describes the exceptions.
#pragma once

#include "pruner/uses.h"

namespace kilnjit::pruner {

// A Condition is met once any of its symbols is *needed*, that is, used by kept code.
using Condition = std::vector<Symbol>;
// A Rule is met once all of its conditions are, so an empty rule is met at once.
using Rule = std::vector<Condition>;
// A declaration is kept once any of its Rules is met. With no rule, it is never kept.
using Rules = std::vector<Rule>;

// A *root* is a declaration that may have an effect even if nothing names it. The search for used code starts at roots.
bool is_root(const Unit& unit, SymbolTable& table, const Entry& entry);

// Say whether this is a constexpr variable that is neither a template nor a member.
bool is_plain_constant(const Unit& unit, const Declaration& declaration);

// A *tag* is a device constant such as `cuda::std::begin`, which is used only for its type.
bool is_device_tag(const Unit& unit, const Declaration& declaration);

// Name look-up may find many declarations. Reach says which of them to keep.
enum class Reach {
  kLikely,    // Only those that overload resolution is likely to choose.
  kPossible,  // All that could be chosen, or could make a choice ambiguous.
  kByName,    // All, whatever their parameter types.
};

// Return the rules for a declaration at namespace scope.
Rules rules_for_entry(Unit& unit, SymbolTable& table, const Entry& entry, Reach reach);

// Return the rules for keeping only a type's forward declaration, or only its stub (its bases and constructors; see
// stubs.h). `for_definition` holds the rules for keeping the whole type.
Rules rules_at_depth(Unit& unit, const Entry& entry, const Rules& for_definition, Depth depth);

Rules rules_for_constructor_of_stub(const Unit& unit, SymbolTable& table, const Entry& constructor);

// Return the rules for a member of a class that is kept.
Rules rules_for_member(const Unit& unit, SymbolTable& table, const Entry& member, Word class_name, Reach reach);

}  // namespace kilnjit::pruner
