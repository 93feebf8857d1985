// Finds the classes and enums that a declaration *requires*: those without which no code can use it. If the pruner
// drops a required type as unused, no kept code can have a value of that type, so the declaration is dropped too.
//
// For example, `hash<Foo>` requires Foo, and `swap(deque<T>&, deque<T>&)` requires deque. `operator<<(ostream&, const
// Foo&)` requires Foo only if no other type converts to Foo.
#pragma once

#include "pruner/rules.h"

namespace kilnjit::pruner {

// Which implicit conversions a call might apply to its arguments. A conversion creates a value of a parameter's class
// without naming the class, so the more conversions are possible, the fewer classes can be required.
enum class Conversions {
  kFromAnything,      // Require a class only if its template arguments must be deduced, as in `deque<T>`.
  kWithoutDeduction,  // Require a class only if it is taken by non-const reference.
  kFromBraces,        // Require a class in both of the cases above.
  kFromValues,        // Like kFromBraces. In any other case, require either the class or a type that converts to it.
  kIgnored,           // Assume no conversions, and require every class. For a function parameter, this is a guess.
};

class RequiredTypes {
 public:
  RequiredTypes(const Unit& unit, SymbolTable& table, const Entry& entry) : unit_(unit), table_(table), entry_(entry) {}

  // For each required type, these methods add a condition to `rule`: "kept code uses this type".
  void add_for_template_arguments(Rule& rule) const;
  void add_for_parameters(Conversions conversions, Rule& rule) const;
  void add_for_signature(Rule& rule) const;  // Parameters as with kIgnored, plus the T of `operator T()`.
  void add_for_class(size_t part_of_name, Rule& rule) const;

  // Say whether this is an unconstrained function template that accepts any arguments, like `f(const T&, U&&)`.
  bool takes_anything() const;

 private:
  void add_for_type(Range type, Conversions conversions, Rule& rule) const;
  bool needs_own_class(Range type, const Name& name, Conversions conversions) const;
  bool is_deduced(const Name& type) const;
  const ConversionSources& sources_of(Symbol type) const;
  bool is_converting(const Declaration& constructor) const;
  bool names_member_type(const std::vector<ClassMember>& members, Range text) const;
  void add_for_arguments_of(const Name& type, Rule& rule) const;
  Range base_required_by(Range argument) const;
  Condition symbols_of(Scope scope, const Name& name, size_t index) const;
  Condition types_behind(Scope scope, const Name& name, int depth) const;
  bool has_nested_class(Symbol outer, Word name) const;
  bool is_template_parameter(const Declaration& declaration, Position name) const;
  bool is_extern_template() const;

  const Unit& unit_;
  SymbolTable& table_;
  const Entry& entry_;
};

}  // namespace kilnjit::pruner
