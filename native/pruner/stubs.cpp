#include "pruner/stubs.h"

namespace kilnjit::pruner {

bool can_be_stub(const Unit& unit, const Declaration& definition) {
  if (unit.has_users_text(definition.range) || has_specifier(unit, definition, {"union"})) return false;
  // A stub keeps only a class's bases and constructors. A class with no constructor or virtual function may be a trait
  // or an aggregate. Such a class needs its other members, so it cannot be a stub.
  bool has_constructor_or_virtual = false;
  for (const ClassMember& member : read_members(unit, definition)) {
    if (may_hide_constructor(unit, definition, member.declaration)) return false;
    const bool is_defaulted_or_deleted = unit.is(member.declaration.range.end - 3, "=");
    has_constructor_or_virtual |= gives_constructor(unit, member.declaration) && !is_defaulted_or_deleted;
    has_constructor_or_virtual |= is_virtual(unit, member.declaration);
  }
  return has_constructor_or_virtual;
}

bool may_hide_constructor(const Unit& unit, const Declaration& definition, const Declaration& member) {
  if (member.form != Form::kOther) return false;
  const Word name = unit.word(definition.name.last());
  for (Position at = member.range.begin; at < member.range.end; at = unit.after(at)) {
    if (unit.is(at, "using") || (unit.word(at) == name && unit.is(at + 1, "("))) return true;
  }
  return false;
}

bool gives_constructor(const Unit& unit, const Declaration& member) {
  const Name& name = member.name;
  if (member.form == Form::kFunction) return !member.has_type && !name.is_operator && !name.is_destructor;
  if (member.form != Form::kUsing || name.parts.size() < 2) return false;
  return unit.word(name.last()) == unit.word(name.qualifier());
}

bool only_names_types(const Unit& unit, Range text) {
  for (Position at = text.begin; at < text.end; ++at) {
    if (unit.is_any(at, {"decltype", "sizeof", "alignof", "typename", "noexcept", "requires", "{"})) return false;
    if (unit.is(at, ">") && unit.is(at + 1, "::")) return false;
    // A type trait may inspect the definitions of its template arguments. Recognise traits by their names.
    const std::string_view word = unit.spelling(at);
    const bool is_trait = word.ends_with("_t") || word.ends_with("_v") || word.find("enable_if") != word.npos;
    if (is_trait && unit.is(at + 1, "<")) return false;
  }
  return true;
}

bool is_plain_free_function(const Unit& unit, const Declaration& function) {
  const bool can_be_declared = function.body.empty() || can_lose_body(unit, function);
  const bool is_free_function = function.form == Form::kFunction && function.name.parts.size() == 1;
  return is_free_function && can_be_declared && is_plain_signature(unit, function);
}

bool is_plain_signature(const Unit& unit, const Declaration& declaration) {
  if (unit.contains(declaration.parameters, "=")) return false;
  if (declaration.is_template && declaration.form != Form::kAlias) return false;
  if (!only_names_types(unit, {declaration.head.begin, declaration.signature_end()})) return false;
  // An override may have a covariant return type (a pointer to a derived class), which needs that class's definition.
  const bool is_overrider = declaration.form == Form::kFunction && !has_specifier(unit, declaration, {"virtual"});
  return !(is_overrider && has_specifier(unit, declaration, {"*", "&"}));
}

}  // namespace kilnjit::pruner
