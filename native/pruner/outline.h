// Lists the namespaces of a unit and the declarations in them, and says where a name could be found.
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
  // These are the namespaces whose names are found here too: inline ones, anonymous ones, and those of
  // using-directives.
  Scopes nominated;
  Scopes inline_relatives;  // These are its inline children, and its parent if it is inline itself.
};

// A Block is one `namespace x { ... }` or `extern "C" { ... }`.
struct Block {
  Range opening;  // This ends with the opening brace.
  bool is_first;  // This is the first block of its namespace, so it must stay even if it is empty.
};

struct Entry {
  Declaration declaration;
  Scope scope;
};

// The Sources of a class are what its constructors convert from.
struct Sources {
  bool has_anything = false;
  std::vector<Symbol> classes;  // Without that, an argument must have one of these classes or enums.
};

// This sums up the declarations of one symbol.
struct Meaning {
  bool has_class = false;
  bool has_enum = false;
  bool has_other = false;
  bool may_be_typedef = false;             // It could be a type that is no class, or a class under another name.
  const Entry* alias = nullptr;            // This is set if the symbol is an alias, or comes from a using-declaration.
  const Entry* definition = nullptr;       // This is the first definition of a class.
  mutable std::optional<Sources> sources;  // These are worked out when they are first needed.
  bool is_class_or_enum() const { return !has_other && !alias; }
};

class Outline {
 public:
  explicit Outline(const Unit& unit);

  // Return the namespaces in which an unqualified name is looked up, from within this one.
  const Scopes& visible_from(Scope scope);
  // Return the namespaces in which a name is looked up if it is qualified with one of these.
  Scopes with_nominated(Scopes scopes) const;
  // Return the namespaces that this name could mean, if it is looked up in these. Aliases are followed.
  Scopes namespaces_named(const Scopes& searched, Word name) const;
  // Return the namespaces that the first `count` parts of a name could mean. If they name a class, there are none.
  Scopes resolve_namespace(const Scopes& visible, const Name& name, size_t count) const;

  const Meaning* meaning_of(Symbol symbol) const;
  // These speak of all the classes that have this name.
  bool may_have_bases(Word class_name) const;
  bool may_have_device_members(Word class_name) const;
  bool may_be_polymorphic(Word class_name);
  // Return the positions of all the functions and using-declarations of this name, in any namespace.
  std::span<const Position> functions_named(Word name) const;
  bool has_function(Word name) const { return function_names_.contains(name); }
  Scope outermost(Scope scope) const;

  std::vector<Namespace> namespaces;
  std::vector<Block> blocks;
  std::deque<Entry> entries;  // These are in the order of the text.

 private:
  void read_scope(Range range, Scope scope);
  Position read_namespace(Position begin, Scope scope);
  Scope enter(Scope parent, Word name, bool is_inline, bool& is_new);
  void read_alias(Position keyword, const Scopes& visible);
  void add_entry(Declaration declaration, Scope scope);
  void add_meanings(const Entry& entry);
  Meaning& meaning_for(Symbol symbol);

  const Unit& unit_;
  SymbolMap<Scope> children_;
  std::unordered_map<Word, Scopes> aliases_;
  std::unordered_map<Scope, Scopes> visible_;
  std::deque<Meaning> meanings_;
  SymbolMap<Meaning*> meaning_by_symbol_;
  std::unordered_map<Word, std::vector<Position>> functions_;
  std::unordered_map<Word, std::vector<const Declaration*>> classes_;
  std::unordered_set<Word> function_names_;
  std::unordered_map<Word, bool> is_polymorphic_;
};

void add_unique(Scopes& scopes, const Scopes& more);

}  // namespace kilnjit::pruner
