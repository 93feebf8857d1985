// Finds a declaration's *gates*: the classes and enums that must be kept before it can apply to anything.
//
// `hash<Foo>` and `swap(deque<T>&, deque<T>&)` are dropped if that class is, since no kept code can then have a value
// of the class. So is `operator<<(ostream&, const Foo&)`, unless another type can be converted to Foo.
#pragma once

#include "pruner/rules.h"

namespace kilnjit::pruner {

// An argument might be converted to a parameter's class, even if no kept code names that class.
enum class Conversions {
  kFromAnything,      // Only a class that must be deduced is a gate.
  kWithoutDeduction,  // Only a class that is taken by a reference without const is a gate.
  kFromBraces,        // Both of those are gates.
  kFromValues,        // So is a class together with those that its constructors convert from.
  kIgnored,           // Every class is a gate. For a parameter, that is only a guess.
};

class Gates {
 public:
  Gates(const Unit& unit, Outline& outline, const Entry& entry) : unit_(unit), outline_(outline), entry_(entry) {}

  // Each of these adds a condition to the rule for every gate that it finds.
  void add_for_template_arguments(Rule& rule) const;
  void add_for_parameters(Conversions conversions, Rule& rule) const;
  void add_for_signature(Rule& rule) const;  // This is a guess, and covers the type of a conversion function too.
  void add_for_class(size_t part_of_name, Rule& rule) const;

  // Say whether this is a function template without constraints, whose parameters are all of deduced types.
  bool takes_anything() const;

 private:
  void add_for_type(Range type, Conversions conversions, Rule& rule) const;
  bool needs_own_class(Range type, const Name& name, Conversions conversions) const;
  bool is_deduced(const Name& type) const;
  const Sources& sources_of(Symbol type) const;
  bool is_converting(const Declaration& constructor) const;
  bool names_member_type(const std::vector<ClassMember>& members, Range text) const;
  void add_for_arguments_of(const Name& type, Rule& rule) const;
  Range base_required_by(Range argument) const;
  Condition symbols_of(Scope scope, const Name& name, size_t index) const;
  Condition types_behind(Scope scope, const Name& name, int depth) const;
  bool has_nested_class(Symbol outer, Word name) const;
  bool has_template_parameter(const Declaration& declaration, Range range) const;
  bool is_extern_template() const;

  const Unit& unit_;
  Outline& outline_;
  const Entry& entry_;
};

}  // namespace kilnjit::pruner
