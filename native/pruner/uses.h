// Lists the symbols that a stretch of code could refer to. The list may have too many, but never too few.
#pragma once

#include <functional>

#include "pruner/outline.h"

namespace kilnjit::pruner {

// These are not namespaces. A symbol in one of them records a fact about a name.
enum PseudoScope : Scope {
  kMember = 0xfffffff0,  // The name could mean a member of any class.
  kMemberCalledBare,     // It could mean one that is called with no arguments, as in `x.index()`.
  kMemberNotCalled,      // It could mean one that is no function, as in `x.index == 0`.
  kMemberType,           // It could mean one that is a type, as in `name::value`.
  kVirtual,              // A kept class has a virtual function of this name.
  kMentioned,            // The name appears somewhere.
  kCalled,               // The name is called without a qualifier, so argument-dependent look-up applies.
  kCalledByUser,         // It is so called in the user's own code.
  kCalledLater,          // The "name" is the position of a function that later code could find in that way.
  kCalledWithBraces,     // The name is called with a braced list as an argument.
  kCalledLoosely,        // It is called with such a list or with template arguments, so deduction rules nothing out.
  kNamedAsValue,         // The user's code has the name without a call, so no argument rules a function out.
  kConvertsToAnything,   // A kept class has a conversion such as `template <class T> operator T()`. The name is zero.
  kAssociated,           // The "name" is a Scope in which argument-dependent look-up could search.
};

// Return the scope of the members of any class of this name.
inline Scope class_scope(Word class_name) { return 0x80000000 | class_name; }

// Return the scope of the names that templates in this outermost namespace call, as under kCalled.
inline Scope callers_in(Scope outermost) { return 0x40000000 | outermost; }

// The Depth says how much of a type is needed.
enum class Depth : uint32_t { kDefinition = 0, kStub = 0x40000000, kDeclaration = 0x80000000 };  // See stubs.h.

// Return the symbol that is needed where only so much of a type is.
inline Symbol at_depth(Symbol type, Depth depth) { return type | static_cast<uint32_t>(depth); }

// Return the word under which a declared name is looked up. All operators share one, and all literal operators another.
Word word_of(Unit& unit, const Name& name);

// An EnclosingClass is a class in whose scope some code stands.
struct EnclosingClass {
  Word name;
  std::unordered_set<Word> members;  // Each of these names hides any that is further out.
  std::unordered_set<Word> types;    // These could be the names of its member types.
  bool has_bases;
  const EnclosingClass* outer;
};

struct Context {
  Scopes visible;  // An unqualified name is looked up in these namespaces.
  const EnclosingClass* enclosing = nullptr;
  bool is_in_unknown_class = false;  // An unqualified name could mean a member of any class.
  Position own_name = 0;             // This token declares a name, and so it does not use one.
  Range parameters = {};             // These are the parameters of the function that the code declares.
  Range template_parameters = {};
  Range body = {};           // This is the body of that function.
  bool is_unparsed = false;  // The declaration is of an unknown form.
  bool is_enum = false;
  bool is_in_template = false;
  bool hides_names = true;  // A local variable or a member is trusted to hide the outer names that are like it.
  Depth depth = Depth::kDefinition;
  Word stub_name = 0;              // The code is in a stub, whose own name must not make it a whole class.
  bool is_only_candidate = false;  // The function is not expected to be chosen, so stubs will do for its parameters.
};

// Return the context of a declaration that stands in a namespace, or in a class within it.
Context context_of(const Unit& unit, Outline& outline, const Declaration& declaration, Context surrounding);

void for_each_use(Unit& unit, const Outline& outline, Range code, const Context& context,
                  const std::function<void(Symbol)>& use);

// Return the position of the declared name, unless the declaration refers to an earlier one by that name.
Position unused_own_name(const Unit& unit, const Declaration& declaration);

void note_member(Unit& unit, const Declaration& member, EnclosingClass& enclosing);

}  // namespace kilnjit::pruner
