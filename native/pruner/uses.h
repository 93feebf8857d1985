// Lists the symbols that a piece of code could refer to. It may list too many, but never too few.
#pragma once

#include <functional>

#include "pruner/symbol_table.h"

namespace kilnjit::pruner {

// A pseudo-scope records how a name is used by code that the pruner keeps. For example, `symbol(kMember, name)` means
// that the name is used as a member.
enum PseudoScope : Scope {
  kMember = 0xfffffff0,  // As a member of any class.
  kMemberCalledBare,     // As a member that is called with no arguments, as in `x.index()`.
  kMemberNotCalled,      // As a member that is not a function, as in `x.index == 0`.
  kMemberType,           // As a member type, as in `name::value`.
  kVirtual,              // As a virtual function of a kept class.
  kMentioned,            // In any way at all.
  kCalled,               // In an unqualified call, so argument-dependent look-up applies.
  kCalledByUser,         // In an unqualified call in the user's own code.
  kCalledLater,          // In an unqualified call after a declaration. The declaration's position replaces the name.
  kCalledWithBraces,     // In a call with a braced list as an argument.
  kCalledLoosely,        // In a call with a braced list or template arguments, so deduction cannot exclude overloads.
  kNamedAsValue,         // In the user's code without a call, as in `&f`, so any overload could be meant.
  kConvertsToAnything,   // A flag, with name 0: a kept class has a conversion like `template <class T> operator T()`.
  kAssociated,           // A Scope replaces the name: argument-dependent look-up could search that namespace.
};

// Return the pseudo-scope for the members of every class named `class_name`.
inline Scope class_scope(Word class_name) { return 0x80000000 | class_name; }

// Return a pseudo-scope like kCalled, but only for calls from templates within the top-level namespace `outermost`.
inline Scope callers_in(Scope outermost) { return 0x40000000 | outermost; }

// How much of a type is needed: its definition, a stub (only its bases and constructors) or a forward declaration.
enum class Depth : uint32_t { kDefinition = 0, kStub = 0x40000000, kDeclaration = 0x80000000 };  // See stubs.h.

// Return the symbol that means "`type` is needed to this depth".
inline Symbol at_depth(Symbol type, Depth depth) { return type | static_cast<uint32_t>(depth); }

// Return the look-up key for a declared name. Literal operators share one key, and all other operators share another.
Word word_of(Unit& unit, const Name& name);

struct EnclosingClass {
  Word name;
  std::unordered_set<Word> members;  // Member names, which hide the same names in outer scopes.
  std::unordered_set<Word> types;    // Names that could be member types.
  bool has_bases;
  const EnclosingClass* outer;
};

struct Context {
  Scopes visible;  // An unqualified name is looked up in these namespaces.
  const EnclosingClass* enclosing = nullptr;
  bool is_in_unknown_class = false;  // An unqualified name could mean a member of any class.
  Position own_name = 0;             // The name that is being declared, which is not a use.
  Range parameters = {};             // The parameters of the function that the code declares.
  Range template_parameters = {};
  Range body = {};           // The body of that function.
  bool is_unparsed = false;  // The declaration is of an unknown form.
  bool is_enum = false;
  bool is_in_template = false;
  bool hides_names = true;  // Assume that a local variable or a member hides outer names with the same spelling.
  Depth depth = Depth::kDefinition;
  Word stub_name = 0;                 // The enclosing stub, if any. Using its name here does not keep the full class.
  bool is_unlikely_overload = false;  // If true, stubs are enough for the function's parameters.
};

Context context_of(const Unit& unit, SymbolTable& table, const Declaration& declaration, Context surrounding);

void for_each_use(Unit& unit, const SymbolTable& table, Range code, const Context& context,
                  const std::function<void(Symbol)>& use);

// Return the position of the declared name, for scans to skip. Return 0 if the name is a use, as in a specialization.
Position unused_own_name(const Unit& unit, const Declaration& declaration);

void note_member(Unit& unit, const Declaration& member, EnclosingClass& enclosing);

}  // namespace kilnjit::pruner
