// Finds a declaration's gates. A gate is a class or enum without which the declaration cannot apply.
//
// `hash<Foo>`, `swap(deque<T>&, deque<T>&)` and `operator<<(ostream&, const Foo&)` are dropped if that class is, since
// no kept code can then have a value of the class.
#pragma once

#include "pruner/rules.h"

namespace kilnjit::pruner {

// An argument might be converted to a parameter's class, even if no kept code names that class.
enum class Conversions {
  kFromBraces,  // Only a class that must be deduced is a gate, since a braced list might be converted to any other.
  kFromValues,  // A class with no converting constructor is a gate too.
  kIgnored,     // Every class is a gate. The function could only have been the choice if no other fitted better.
};

class Gates {
 public:
  Gates(const Unit& unit, Outline& outline, const Entry& entry) : unit_(unit), outline_(outline), entry_(entry) {}

  // Each of these adds a condition to the rule for every gate that it finds.
  void add_for_template_arguments(Rule& rule) const;
  void add_for_parameters(Conversions conversions, Rule& rule) const;
  void add_for_class(size_t part_of_name, Rule& rule) const;

  // Say whether this is a function template without constraints, whose parameters are all of deduced types.
  bool takes_anything() const;

 private:
  void add_for_type(Range type, Conversions conversions, Rule& rule) const;
  bool may_be_converted_to(Symbol type) const;
  bool has_converting_constructor(const Declaration& definition) const;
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
