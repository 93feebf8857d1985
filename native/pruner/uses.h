// Lists the symbols that a piece of code could refer to. It may list too many, but never too few.
#pragma once

#include <functional>

#include "pruner/symbol_table.h"

namespace kilnjit::pruner {

// Made-up scopes. `symbol(scope, name)` with one of these records how kept code uses the name.
enum PseudoScope : Scope {
  kMember = 0xfffffff0,  // As a member of any class.
  kMemberCalledBare,     // As a member that is called with no arguments, as in `x.index()`.
  kMemberNotCalled,      // As a member that is not a function, as in `x.index == 0`.
  kMemberType,           // As a member type, as in `name::value`.
  kVirtual,              // As a virtual function of a kept class.
  kMentioned,            // In any way at all.
  kCalled,               // In an unqualified call, so argument-dependent look-up applies.
  kCalledByUser,         // In an unqualified call in the user's own code.
  kCalledLater,          // In an unqualified call after a declaration, whose position takes the place of the name.
  kCalledWithBraces,     // In a call with a braced list as an argument.
  kCalledLoosely,        // In a call with a braced list or template arguments, so deduction rules nothing out.
  kNamedAsValue,         // In the user's code without a call, so there are no arguments to rule an overload out.
  kConvertsToAnything,   // The name is zero. A kept class has a conversion such as `template <class T> operator T()`.
  kAssociated,           // The name is a Scope, which argument-dependent look-up could search.
};

// Return the made-up scope for the members of any class of this name.
inline Scope class_scope(Word class_name) { return 0x80000000 | class_name; }

// Return a made-up scope like kCalled, but only for the calls by templates in this outermost namespace.
inline Scope callers_in(Scope outermost) { return 0x40000000 | outermost; }

// How much of a type is needed: its definition, a stub or a forward declaration.
enum class Depth : uint32_t { kDefinition = 0, kStub = 0x40000000, kDeclaration = 0x80000000 };  // See stubs.h.

// Return the symbol that stands for this much of a type.
inline Symbol at_depth(Symbol type, Depth depth) { return type | static_cast<uint32_t>(depth); }

// Return the word under which a declared name is looked up. All operators share one, and all literal operators another.
Word word_of(Unit& unit, const Name& name);

// A class around the code that is being scanned.
struct EnclosingClass {
  Word name;
  std::unordered_set<Word> members;  // Each of these names hides any that is further out.
  std::unordered_set<Word> types;    // These could be the names of its member types.
  bool has_bases;
  const EnclosingClass* outer;
};

// What is known about the surroundings of a piece of code.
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
  bool hides_names = true;  // Trust a local variable or a member to hide outer names with the same spelling.
  Depth depth = Depth::kDefinition;
  Word stub_name = 0;                 // The stub around the code. Naming it here must not keep the whole class.
  bool is_unlikely_overload = false;  // If true, stubs are enough for the function's parameters.
};

// Return the context of a declaration in a namespace or a class.
Context context_of(const Unit& unit, SymbolTable& table, const Declaration& declaration, Context surrounding);

void for_each_use(Unit& unit, const SymbolTable& table, Range code, const Context& context,
                  const std::function<void(Symbol)>& use);

// Return the position of the declared name, or 0 if it refers to an earlier declaration, as a specialization does.
Position unused_own_name(const Unit& unit, const Declaration& declaration);

// Record the names that a member declares.
void note_member(Unit& unit, const Declaration& member, EnclosingClass& enclosing);

// Return the symbols that no token names: what the compiler looks up by itself, and what pragmas name.
std::vector<Symbol> implicit_uses(Unit& unit, const SymbolTable& table);

// Return the symbols that keep whatever has this name, in any namespace or class.
std::vector<Symbol> uses_in_every_scope(const SymbolTable& table, Word name);

}  // namespace kilnjit::pruner
