#include "pruner/rules.h"

#include <algorithm>

#include "pruner/gates.h"
#include "pruner/uses.h"

namespace kilnjit::pruner {
namespace {

const Rules kAlways = {Rule{}};

bool is_inline(const Unit& unit, const Declaration& declaration) {
  return has_specifier(unit, declaration, {"inline", "__inline", "__inline__", "constexpr", "consteval"});
}

bool has_call(const Unit& unit, Range range) {
  for (Position at = range.begin; at < range.end; ++at) {
    if (unit.is(at, "new") || (unit.is_identifier(at) && unit.is_any(at + 1, {"(", "{", "<"}))) return true;
  }
  return false;
}

// Say whether a list is surely one of parameters, and not one of arguments.
bool are_parameters(const Unit& unit, Range list) {
  for (Position at = list.begin; at < list.end; at = unit.after(at)) {
    if (unit.is(at, "<")) break;
    const bool is_type = unit.kind(at) == Kind::kTypeKeyword || unit.is(at, "const");
    const bool has_name = unit.is_identifier(at) && unit.is_identifier(at + 1);
    const bool ends_type = unit.is_any(at, {"*", "&"}) && unit.is_any(at + 1, {",", ")"});
    if ((is_type && !unit.is(at + 1, "(")) || has_name || ends_type) return true;
  }
  return list.empty();
}

bool is_root_variable(const Unit& unit, const Declaration& variable) {
  const Range initializer = {skip_attributes(unit, variable.name.end), variable.range.end - 1};
  if (variable.is_template || (has_specifier(unit, variable, {"extern"}) && !unit.contains(initializer, "=")))
    return false;
  if (is_device_tag(unit, variable)) return false;
  // Even an unused device variable takes a place in the binary, which moves the addresses that kernels use.
  if (has_attribute(unit, variable, {"device", "constant", "managed"})) return true;
  if (has_specifier(unit, variable, {"constexpr"})) return false;
  // A constant or a table whose value is written out has no effect. Any other variable may register something.
  const bool is_table = has_specifier(unit, variable, {"static"}) && unit.contains(initializer, "{");
  const bool is_constant = has_specifier(unit, variable, {"const"}) && variable.name.parts.size() == 1;
  return !((is_table || is_constant) && unit.contains(initializer, "=") && !has_call(unit, initializer));
}

bool is_root_function(const Unit& unit, const Declaration& function, bool is_in_anonymous_namespace) {
  if (function.is_template || function.name.parts.size() > 1) return false;
  if (has_attribute(unit, function, {"global"})) return true;
  const bool is_local = is_in_anonymous_namespace || has_specifier(unit, function, {"static"});
  if (!function.body.empty()) return !is_local && !is_inline(unit, function);  // Another file may call it.
  // `static Registrar registrar(name);` looks like a function, but is a variable.
  const bool has_literal_argument = unit.kind(function.parameters.begin) == Kind::kLiteral;
  return has_literal_argument || (is_local && !is_inline(unit, function) && !are_parameters(unit, function.parameters));
}

bool needs_arguments(const Unit& unit, const Declaration& member) {
  const std::vector<Range> parameters = split_list(unit, member.parameters);
  if (parameters.empty() || unit.is(parameters[0].begin, "void") || unit.is(parameters[0].begin, "this")) return false;
  return !unit.contains(parameters[0], "=") && !unit.contains(parameters[0], "...");
}

// Return the rule for a definition outside its class, such as that of `Tensor::add`. The class is at `class_index`.
Rule rule_for_member_definition(const Unit& unit, Outline& outline, const Declaration& definition, const Gates& gates,
                                size_t class_index) {
  Rule rule;
  gates.add_for_class(class_index, rule);
  const bool is_class_known = !rule.empty() && !definition.is_instantiation;
  const auto& parts = definition.name.parts;
  const bool is_named_function =
      definition.form == Form::kFunction && definition.has_type && !definition.name.is_operator;
  const bool is_constant = definition.form == Form::kVariable && has_specifier(unit, definition, {"constexpr"});
  const bool is_kept_by_name = is_named_function || is_constant || definition.form == Form::kClass;
  const size_t end = is_kept_by_name ? parts.size() : parts.size() - 1;
  for (size_t index = class_index + 1; index < end; ++index) {
    const Word member = unit.word(parts[index].identifier);
    // Behind a typedef, the class's own name is unknown. Then any use of the member's name must do.
    const Scope owner = is_class_known ? class_scope(unit.word(parts[index - 1].identifier)) : Scope(kMentioned);
    rule.push_back({symbol(owner, member)});
    if (outline.may_be_polymorphic(unit.word(parts[index - 1].identifier)))
      rule.back().push_back(symbol(kVirtual, member));
  }
  return rule;
}

}  // namespace

bool is_device_tag(const Unit& unit, const Declaration& declaration) {
  if (declaration.form != Form::kVariable || declaration.is_template) return false;
  if (!has_attribute(unit, declaration, {"device"}) || !has_specifier(unit, declaration, {"constexpr"})) return false;
  for (Position at = declaration.head.begin; at < declaration.head.end; at = unit.after(at)) {
    if (unit.kind(at) == Kind::kTypeKeyword && !unit.is(at, "auto")) return false;
  }
  const Position semicolon = declaration.range.end - 1;
  const bool has_empty_arguments = unit.is_any(semicolon - 2, {"{", "("}) && unit.is_any(semicolon - 1, {"}", ")"});
  return has_empty_arguments || semicolon == declaration.name.end;
}

bool is_root(const Unit& unit, const Outline& outline, const Entry& entry) {
  const Declaration& declaration = entry.declaration;
  const uint32_t last_marker = unit.tokens[declaration.range.end - 1].marker;
  for (uint32_t marker = unit.tokens[declaration.range.begin].marker; marker <= last_marker; ++marker) {
    if (!unit.markers[marker].is_library) return true;
  }
  if (declaration.form == Form::kOther) return true;
  if (declaration.is_instantiation && !unit.is(declaration.range.begin, "extern")) return true;
  if (declaration.form != Form::kVariable && declaration.form != Form::kFunction) return false;
  if (has_attribute(unit, declaration, {"constructor", "destructor", "used", "alias", "ifunc"})) return true;
  if (declaration.form == Form::kVariable) return is_root_variable(unit, declaration);
  return is_root_function(unit, declaration, outline.namespaces[entry.scope].is_anonymous);
}

Rules rules_for_entry(Unit& unit, Outline& outline, const Entry& entry, bool is_gated) {
  const Declaration& declaration = entry.declaration;
  const Name& name = declaration.name;
  if (declaration.form == Form::kAssertion) return {};
  if (!declaration.other_names.empty() || name.parts.empty()) {
    if (name.parts.size() > 1) return kAlways;
    Condition names;
    for (const Word word : declared_names(unit, declaration)) names.push_back(symbol(entry.scope, word));
    return {{names}};
  }

  const Gates gates(unit, outline, entry);
  Rule gate_rule;
  if (is_gated && declaration.form != Form::kUsing) gates.add_for_template_arguments(gate_rule);

  // These are the namespaces that the declared name belongs to.
  Scopes homes = {entry.scope};
  if (name.parts.size() > 1 && declaration.form != Form::kUsing) {
    for (size_t count = 1; count < name.parts.size(); ++count) {
      homes = outline.resolve_namespace(outline.visible_from(entry.scope), name, count);
      if (homes.empty()) {
        Rule rule = rule_for_member_definition(unit, outline, declaration, gates, count - 1);
        rule.insert(rule.end(), gate_rule.begin(), gate_rule.end());
        return {rule};
      }
    }
    homes = outline.with_nominated(homes);
  }
  // A specialization may stand outside the inline namespace of its template.
  if (declaration.is_template) add_unique(homes, outline.namespaces[entry.scope].inline_relatives);

  const Word word = word_of(unit, name);
  Condition named;
  Condition associated;
  for (const Scope home : homes) {
    named.push_back(symbol(home, word));
    associated.push_back(symbol(kAssociated, home));
  }
  const auto with_gates = [&](Rule rule, Conversions conversions) {
    rule.insert(rule.end(), gate_rule.begin(), gate_rule.end());
    if (is_gated && declaration.has_type && name.parts.size() == 1) gates.add_for_parameters(conversions, rule);
    return rule;
  };
  const bool is_using_function = declaration.form == Form::kUsing && (name.is_operator || outline.has_function(word));
  if (declaration.form != Form::kFunction && !is_using_function) {
    return {with_gates({named}, Conversions::kIgnored)};
  }
  // Conversions are ignored for operators, and for what one library could call in another only through its arguments.
  // Those would otherwise keep nearly everything.
  // A template that takes anything at all is not meant to be found by other libraries in that way.
  const Scope callers = gates.takes_anything() ? callers_in(outline.outermost(entry.scope)) : Scope(kCalled);
  const Condition called_by_library = {symbol(callers, word), symbol(kCalledLater, declaration.range.begin)};
  Rules rules = {with_gates({associated, called_by_library}, Conversions::kIgnored)};
  if (name.is_operator) {
    rules.push_back(with_gates({named}, Conversions::kIgnored));
    return rules;
  }
  for (Rule found : {Rule{named}, Rule{associated, {symbol(kCalledByUser, word)}}}) {
    rules.push_back(with_gates(found, Conversions::kFromValues));
    found.push_back({symbol(kCalledWithBraces, word)});
    rules.push_back(with_gates(found, Conversions::kFromBraces));
  }
  return rules;
}

Rules rules_for_member(const Unit& unit, Outline& outline, const Declaration& member, Word class_name) {
  // Constructors, destructors and operators run without being named, and data decides the layout.
  const bool is_named_function = member.form == Form::kFunction && member.has_type && !member.name.is_operator;
  const bool is_constant = member.form == Form::kVariable && has_specifier(unit, member, {"constexpr"});
  const bool is_type = member.form == Form::kClass || member.form == Form::kAlias;
  if (!is_named_function && !is_constant && !is_type) return kAlways;

  const Scope any_class = has_specifier(unit, member, {"friend"}) ? kMentioned : kMember;
  Condition names;
  for (const Word name : declared_names(unit, member)) {
    names.push_back(symbol(any_class, name));
    names.push_back(symbol(class_scope(class_name), name));
    const bool is_method = is_named_function && !has_specifier(unit, member, {"static"});
    if (!is_method) names.push_back(symbol(kMemberNotCalled, name));
    if (!needs_arguments(unit, member)) names.push_back(symbol(kMemberCalledBare, name));
    // A function can override another without saying so.
    const bool may_override = is_named_function && !is_virtual(unit, member) && outline.may_have_bases(class_name);
    if (may_override && outline.may_be_polymorphic(class_name)) names.push_back(symbol(kVirtual, name));
  }
  return {{names}};
}

}  // namespace kilnjit::pruner
