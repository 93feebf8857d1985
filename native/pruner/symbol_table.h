// A translation unit's namespaces and the declarations in them, with an approximation of C++'s name look-up.
#pragma once

#include <deque>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "pruner/declaration.h"
#include "pruner/symbol_map.h"

namespace kilnjit::pruner {

// A Scope is the number of a namespace.
using Scope = uint32_t;
using Scopes = std::vector<Scope>;
constexpr Scope kGlobal = 0;

inline Symbol symbol(Scope scope, Word name) { return uint64_t(scope) << 32 | name; }
inline Scope scope_of(Symbol symbol) { return symbol >> 32; }
inline Word name_of(Symbol symbol) { return Word(symbol); }

struct Namespace {
  Scope parent;
  Word name;
  bool is_anonymous;
  // The namespaces whose names are visible here too: inline and anonymous children, and `using namespace` targets.
  Scopes nominated;
  Scopes inline_relatives;  // The inline children, plus the parent if this namespace is inline.
};

// A Block is one `namespace x { ... }` or `extern "C" { ... }`.
struct Block {
  Range opening;  // Up to and including the opening brace.
  bool is_first;  // This block first declares its namespace, so the pruner keeps it even if it is empty.
};

// An Entry is a declaration at namespace scope.
struct Entry {
  Declaration declaration;
  Scope scope;
};

// The types that a class's constructors convert from.
struct ConversionSources {
  bool has_anything = false;    // Any type at all may convert.
  std::vector<Symbol> classes;  // Otherwise, the argument's type must be one of these classes or enums.
};

// A summary of all the declarations of one symbol.
struct SymbolInfo {
  bool has_class = false;
  bool has_enum = false;
  bool has_other = false;                            // Names a function, variable, enumerator or typedef.
  bool may_be_typedef = false;                       // May name an enum, a typedef or an alias.
  const Entry* alias = nullptr;                      // The symbol's first alias or using-declaration.
  const Entry* definition = nullptr;                 // The first definition of a class.
  mutable std::optional<ConversionSources> sources;  // Computed on first use.
  bool is_class_or_enum() const { return !has_other && !alias; }
};

class SymbolTable {
 public:
  explicit SymbolTable(const Unit& unit);

  // Return the namespaces in which code in `scope` looks up an unqualified name.
  const Scopes& visible_from(Scope scope);
  // Return `scopes` plus their nominated namespaces. A look-up qualified with one of `scopes` searches all of these.
  Scopes with_nominated(Scopes scopes) const;
  // Return the namespaces that `name` could mean when looked up in `searched`, following namespace aliases.
  Scopes namespaces_named(const Scopes& searched, Word name) const;
  // Return the namespaces that the first `count` parts of a name could mean. Return none if a part is a class.
  Scopes resolve_namespace(const Scopes& visible, const Name& name, size_t count) const;
  // Return the namespaces in which to look up part `index` of a name that is written in `scope`.
  Scopes scopes_to_search(Scope scope, const Name& name, size_t index);

  const SymbolInfo* info_of(Symbol symbol) const;
  bool could_be_type(const Scopes& searched, Word name) const;
  // The next three consider every class named `class_name`, in any scope.
  bool may_have_bases(Word class_name) const;
  bool may_have_device_members(Word class_name) const;
  bool may_be_polymorphic(Word class_name);
  // Return the positions of all the functions and using-declarations with this name, in any namespace.
  std::span<const Position> functions_named(Word name) const;
  bool has_function(Word name) const { return function_names_.contains(name); }
  Scope outermost(Scope scope) const;

  std::vector<Namespace> namespaces;
  std::vector<Block> blocks;
  std::deque<Entry> entries;  // In source order.

 private:
  void read_scope(Range range, Scope scope);
  Position read_namespace(Position begin, Scope scope);
  Scope enter(Scope parent, Word name, bool is_inline, bool& is_new);
  void read_alias(Position keyword, const Scopes& visible);
  void add_entry(Declaration declaration, Scope scope);
  void add_symbols(const Entry& entry);
  SymbolInfo& info_for(Symbol symbol);

  const Unit& unit_;
  SymbolMap<Scope> children_;
  std::unordered_map<Word, Scopes> aliases_;
  std::unordered_map<Scope, Scopes> visible_;
  std::deque<SymbolInfo> infos_;
  SymbolMap<SymbolInfo*> info_by_symbol_;
  std::unordered_map<Word, std::vector<Position>> functions_;
  std::unordered_map<Word, std::vector<const Declaration*>> classes_;
  std::unordered_set<Word> function_names_;
  std::unordered_map<Word, bool> is_polymorphic_;
};

void add_unique(Scopes& scopes, const Scopes& more);

}  // namespace kilnjit::pruner
