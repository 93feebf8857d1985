// Finds the classes and enums that a declaration requires. It is kept only if they are.
//
// For example, `hash<Foo>` requires Foo, and `swap(deque<T>&, deque<T>&)` requires deque: once the class is dropped, no
// kept code can have a value of it. `operator<<(ostream&, const Foo&)` requires Foo unless another type converts to it.
#pragma once

#include "pruner/rules.h"

namespace kilnjit::pruner {

// Which conversions to allow for. A call can convert an argument to a parameter's class without naming that class.
enum class Conversions {
  kFromAnything,      // Require a class only if it must be deduced.
  kWithoutDeduction,  // Require a class only if it is taken by non-const reference.
  kFromBraces,        // Require it in either of those cases.
  kFromValues,        // In other cases too, require the class or one that its constructors convert from.
  kIgnored,           // Require every class. For a parameter, that is only a guess.
};

class RequiredTypes {
 public:
  RequiredTypes(const Unit& unit, SymbolTable& table, const Entry& entry) : unit_(unit), table_(table), entry_(entry) {}

  // These add a condition to the rule for each required type.
  void add_for_template_arguments(Rule& rule) const;
  void add_for_parameters(Conversions conversions, Rule& rule) const;
  void add_for_signature(Rule& rule) const;  // A guess. It includes the type of a conversion function.
  void add_for_class(size_t part_of_name, Rule& rule) const;

  // Say whether this is a function template without constraints, whose parameters are all of deduced types.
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
