// Builds the rules that say when the pruner keeps a library declaration. rules.h defines Rule, Condition and "root".
#include "pruner/rules.h"

#include <algorithm>

#include "pruner/required_types.h"
#include "pruner/stubs.h"
#include "pruner/uses.h"

namespace kilnjit::pruner {
namespace {

const Rules kAlways = {Rule{}};

bool is_inline(const Unit& unit, const Declaration& declaration) {
  return has_specifier(unit, declaration, {"inline", "__inline", "__inline__", "constexpr", "consteval"});
}

// Say whether the parentheses surely hold parameters, and not the arguments of a variable's constructor.
bool are_parameters(const Unit& unit, SymbolTable& table, const Entry& entry) {
  const Range list = entry.declaration.parameters;
  if (const auto first = read_name(unit, list.begin); first && !unit.is_any(first->end, {"(", "{"})) {
    const Scopes searched = table.scopes_to_search(entry.scope, *first, first->parts.size() - 1);
    if (table.could_be_type(searched, unit.word(first->last()))) return true;
  }
  for (Position at = list.begin; at < list.end; at = unit.after(at)) {
    if (unit.is(at, "<")) break;
    const bool is_type = unit.kind(at) == Kind::kTypeKeyword || unit.is_any(at, {"const", "..."});
    const bool has_name = unit.is_identifier(at) && unit.is_identifier(at + 1);
    const bool ends_type = unit.is_any(at, {"*", "&"}) && unit.is_any(at + 1, {",", ")"});
    if ((is_type && !unit.is(at + 1, "(")) || has_name || ends_type) return true;
  }
  return list.empty();
}

// Say whether a variable has a built-in or C type. Assume that a type outside any namespace comes from a C library.
bool has_c_type(const Unit& unit, const SymbolTable& table, const Entry& entry) {
  const Range head = entry.declaration.head;
  for (Position at = skip_attributes(unit, head.begin); at < head.end; at = skip_attributes(unit, at + 1)) {
    if (unit.is(at, "auto") || unit.is(at, "<")) return false;
    if (!unit.is_identifier(at) || unit.is(at + 1, "::")) continue;
    for (Scope scope = entry.scope; scope != kGlobal; scope = table.namespaces[scope].parent) {
      const SymbolInfo* info = table.info_of(symbol(scope, unit.word(at)));
      if (info && (info->has_class || info->alias)) return false;
    }
    if (!table.info_of(symbol(kGlobal, unit.word(at)))) return false;
  }
  return true;
}

bool may_call(const Unit& unit, Range initializer) {
  for (Position at = initializer.begin; at < initializer.end; ++at) {
    const bool is_lambda = unit.is(at, "]") && unit.is_any(at + 1, {"(", "{", "<"});
    if (is_lambda || unit.is(at, "new") || (unit.is_identifier(at) && unit.is_any(at + 1, {"(", "{", "<"})))
      return true;
  }
  return false;
}

bool is_root_variable(const Unit& unit, const SymbolTable& table, const Entry& entry) {
  const Declaration& variable = entry.declaration;
  const Range initializer = {skip_attributes(unit, variable.name.end), variable.range.end - 1};
  if (variable.is_template || (has_specifier(unit, variable, {"extern"}) && !unit.contains(initializer, "=")))
    return false;
  if (is_device_tag(unit, variable)) return false;
  // Keep even an unused device variable, since dropping it would change the addresses of the variables after it.
  if (has_attribute(unit, variable, {"device", "constant", "managed"})) return true;
  if (has_specifier(unit, variable, {"constexpr"})) return false;
  // A static or const variable of a C type can be dropped if its initializer calls nothing. Others may have effects.
  const bool is_private = has_specifier(unit, variable, {"static", "const"}) && variable.name.parts.size() == 1;
  return !is_private || !has_c_type(unit, table, entry) || may_call(unit, initializer);
}

// Say whether a class defines a variable such as `static inline int id = enrol();`, whose initializer always runs.
bool defines_variable(const Unit& unit, const Declaration& definition) {
  if (!definition.is_class_definition()) return false;
  if (definition.is_template && !definition.template_parameters.empty()) return false;
  if (!unit.contains(definition.body, "inline")) return false;
  return std::ranges::any_of(read_members(unit, definition), [&](const ClassMember& item) {
    const Declaration& member = item.declaration;
    if (member.form == Form::kOther) return unit.contains(member.range, "static");
    if (member.form != Form::kVariable || member.is_template) return defines_variable(unit, member);
    return has_specifier(unit, member, {"inline"}) && !has_specifier(unit, member, {"constexpr"});
  });
}

bool is_root_function(const Unit& unit, SymbolTable& table, const Entry& entry) {
  const Declaration& function = entry.declaration;
  if (function.is_template || function.name.parts.size() > 1) return false;
  if (has_attribute(unit, function, {"global"})) return true;
  const bool is_local = table.namespaces[entry.scope].is_anonymous || has_specifier(unit, function, {"static"});
  if (!function.body.empty()) return !is_local && !is_inline(unit, function);  // Another file may call it.
  // `static Registrar registrar(name);` looks like a function, but is a variable.
  const bool has_literal_argument = unit.kind(function.parameters.begin) == Kind::kLiteral;
  const bool may_be_in_header = is_local || has_specifier(unit, function, {"inline"});
  if (has_specifier(unit, function, {"constexpr", "void"}) || function.name.is_operator) return false;
  return has_literal_argument || (may_be_in_header && !are_parameters(unit, table, entry));
}

bool needs_arguments(const Unit& unit, const Declaration& member) {
  const std::vector<Range> parameters = split_list(unit, member.parameters);
  if (parameters.empty() || unit.is(parameters[0].begin, "void") || unit.is(parameters[0].begin, "this")) return false;
  return !unit.contains(parameters[0], "=") && !unit.contains(parameters[0], "...");
}

// Say whether rules_for_unnamed_call() applies. The member must be one that is called without being named (a
// constructor, destructor or operator). If it has a body, that body must be removable.
bool suits_guess_by_signature(const Unit& unit, const Declaration& member) {
  const bool is_called_without_name = member.form == Form::kFunction && (!member.has_type || member.name.is_operator);
  return is_called_without_name && (member.body.empty() || can_lose_body(unit, member));
}

// Guess that a constructor or a member operator is called only if other code names the classes in its signature.
Rules rules_for_unnamed_call(const RequiredTypes& required, const Rule& for_class, Word class_name) {
  Rules rules = {for_class, for_class};
  required.add_for_signature(rules[0]);
  rules[1].push_back({symbol(kCalledWithBraces, class_name)});
  return rules;
}

// Return the rule for an out-of-class definition like `Tensor::add`. `name.parts[class_index]` names the class.
Rule rule_for_member_definition(const Unit& unit, SymbolTable& table, const Declaration& definition,
                                const RequiredTypes& required, size_t class_index) {
  Rule rule;
  required.add_for_class(class_index, rule);
  const bool is_class_known = !rule.empty() && !definition.is_instantiation;
  const auto& parts = definition.name.parts;
  const bool is_named_function =
      definition.form == Form::kFunction && definition.has_type && !definition.name.is_operator;
  const bool is_constant = definition.form == Form::kVariable && has_specifier(unit, definition, {"constexpr"});
  const bool is_kept_by_name = is_named_function || is_constant || definition.form == Form::kClass;
  const size_t end = is_kept_by_name ? parts.size() : parts.size() - 1;
  for (size_t index = class_index + 1; index < end; ++index) {
    const Word member = unit.word(parts[index].identifier);
    // If the qualifier is a typedef, the real class is unknown, so any use of the member's name keeps the definition.
    const Scope owner = is_class_known ? class_scope(unit.word(parts[index - 1].identifier)) : Scope(kMentioned);
    rule.push_back({symbol(owner, member)});
    if (table.may_be_polymorphic(unit.word(parts[index - 1].identifier)))
      rule.back().push_back(symbol(kVirtual, member));
  }
  return rule;
}

}  // namespace

bool is_plain_constant(const Unit& unit, const Declaration& declaration) {
  if (declaration.form != Form::kVariable || declaration.is_template || declaration.name.parts.size() > 1) return false;
  return has_specifier(unit, declaration, {"constexpr"});
}

bool is_device_tag(const Unit& unit, const Declaration& declaration) {
  if (!is_plain_constant(unit, declaration) || !has_attribute(unit, declaration, {"device"})) return false;
  for (Position at = declaration.head.begin; at < declaration.head.end; at = unit.after(at)) {
    if (unit.kind(at) == Kind::kTypeKeyword && !unit.is(at, "auto")) return false;
  }
  const Position semicolon = declaration.range.end - 1;
  const bool has_empty_arguments = unit.is_any(semicolon - 2, {"{", "("}) && unit.is_any(semicolon - 1, {"}", ")"});
  return has_empty_arguments || semicolon == declaration.name.end;
}

bool is_root(const Unit& unit, SymbolTable& table, const Entry& entry) {
  const Declaration& declaration = entry.declaration;
  if (unit.has_users_text(declaration.range) || declaration.form == Form::kOther) return true;
  if (declaration.is_instantiation && !unit.is(declaration.range.begin, "extern")) return true;
  if (declaration.form != Form::kVariable && declaration.form != Form::kFunction)
    return defines_variable(unit, declaration);
  if (has_attribute(unit, declaration, {"constructor", "destructor", "used", "alias", "ifunc"})) return true;
  if (declaration.form == Form::kVariable) return is_root_variable(unit, table, entry);
  return is_root_function(unit, table, entry);
}

Rules rules_for_entry(Unit& unit, SymbolTable& table, const Entry& entry, Reach reach) {
  const bool checks_types = reach != Reach::kByName;
  const Declaration& declaration = entry.declaration;
  const Name& name = declaration.name;
  if (declaration.form == Form::kAssertion) return {};
  if (!declaration.other_names.empty() || name.parts.empty()) {
    if (name.parts.size() > 1) return kAlways;
    Condition names;
    for (const Word word : declared_names(unit, declaration)) names.push_back(symbol(entry.scope, word));
    return {{names}};
  }

  const RequiredTypes required(unit, table, entry);
  Rule for_arguments;
  if (checks_types && declaration.form != Form::kUsing) required.add_for_template_arguments(for_arguments);

  // The namespaces that the declared name belongs to.
  Scopes homes = {entry.scope};
  if (name.parts.size() > 1 && declaration.form != Form::kUsing) {
    for (size_t count = 1; count < name.parts.size(); ++count) {
      homes = table.resolve_namespace(table.visible_from(entry.scope), name, count);
      if (homes.empty()) {
        Rule rule = rule_for_member_definition(unit, table, declaration, required, count - 1);
        append(rule, for_arguments);
        if (reach != Reach::kLikely || !suits_guess_by_signature(unit, declaration)) return {rule};
        return rules_for_unnamed_call(required, rule, unit.word(name.qualifier()));
      }
    }
    homes = table.with_nominated(homes);
  }
  // A specialization may be declared outside the inline namespace that holds its template.
  if (declaration.is_template) add_unique(homes, table.namespaces[entry.scope].inline_relatives);

  const Word word = word_of(unit, name);
  Condition named;
  Condition associated;
  for (const Scope home : homes) {
    named.push_back(symbol(home, word));
    associated.push_back(symbol(kAssociated, home));
  }
  const auto with_types = [&](Rule rule, Conversions conversions) {
    append(rule, for_arguments);
    if (checks_types && declaration.has_type && name.parts.size() == 1) required.add_for_parameters(conversions, rule);
    return rule;
  };
  const bool is_using_function = declaration.form == Form::kUsing && (name.is_operator || table.has_function(word));
  if (declaration.form != Form::kFunction && !is_using_function) {
    return {with_types({named}, Conversions::kIgnored)};
  }

  const Symbol called_by_user = symbol(kCalledByUser, word);
  const Symbol called_later = symbol(kCalledLater, declaration.range.begin);
  Rules rules = {{named, {symbol(kNamedAsValue, word)}}};
  if (reach != Reach::kLikely) {
    for (Rule found : {Rule{named}, Rule{associated, {called_by_user, symbol(kCalled, word), called_later}}}) {
      rules.push_back(with_types(found, Conversions::kFromValues));
      found.push_back({symbol(kCalledLoosely, word)});
      rules.push_back(with_types(found, Conversions::kWithoutDeduction));
      found.back() = {symbol(kConvertsToAnything, 0)};
      rules.push_back(with_types(found, Conversions::kFromAnything));
    }
    return rules;
  }
  // Guess that no argument is converted when an operator is called, or when library code finds a function by argument-
  // dependent look-up. Also guess that such look-up picks an unconstrained template only for calls in the same library.
  const Scope callers = required.takes_anything() ? callers_in(table.outermost(entry.scope)) : Scope(kCalled);
  rules.push_back(with_types({associated, {symbol(callers, word), called_later}}, Conversions::kIgnored));
  if (name.is_operator) {
    rules.push_back(with_types({named}, Conversions::kIgnored));
    return rules;
  }
  // Also guess that there is no conversion for a one-parameter function with many overloads, such as `toString`.
  const bool is_one_of_many =
      split_list(unit, declaration.parameters).size() == 1 && table.functions_named(word).size() > 2;
  for (Rule found : {Rule{named}, Rule{associated, {called_by_user}}}) {
    rules.push_back(with_types(found, is_one_of_many ? Conversions::kIgnored : Conversions::kFromValues));
    found.push_back({symbol(kCalledWithBraces, word)});
    rules.push_back(with_types(found, Conversions::kFromBraces));
  }
  return rules;
}

Rules rules_at_depth(Unit& unit, const Entry& entry, const Rules& for_definition, Depth depth) {
  const Form form = entry.declaration.form;
  const Name& name = entry.declaration.name;
  if (name.parts.empty() || name.is_operator) return {};
  if (form == Form::kAlias || form == Form::kUsing)
    return {{{at_depth(symbol(entry.scope, word_of(unit, name)), depth)}}};
  if (form != Form::kClass || for_definition.empty() || for_definition[0].empty()) return {};

  // Neither a specialization nor a definition with a qualified name can be the first declaration of its class.
  const bool is_specialization = unit.is(name.last() + 1, "<");
  const bool is_qualified = name.parts.size() > 1;
  if (depth == Depth::kDeclaration && (is_specialization || is_qualified)) return {};
  Rule rule = for_definition[0];
  const bool may_be_nested = is_qualified && (is_specialization || rule.size() > 1);
  if (may_be_nested) return {};
  for (Symbol& type : rule[0]) type = at_depth(type, depth);  // rule[0] is the class. The rest are its required types.
  return {rule};
}

Rules rules_for_constructor_of_stub(const Unit& unit, SymbolTable& table, const Entry& constructor) {
  Rules rules = {{}, {{symbol(kConvertsToAnything, 0)}}};
  const RequiredTypes required(unit, table, constructor);
  required.add_for_parameters(Conversions::kFromValues, rules[0]);
  required.add_for_parameters(Conversions::kFromAnything, rules[1]);
  return rules;
}

Rules rules_for_member(const Unit& unit, SymbolTable& table, const Entry& entry, Word class_name, Reach reach) {
  const Declaration& member = entry.declaration;
  if (reach == Reach::kLikely && suits_guess_by_signature(unit, member)) {
    return rules_for_unnamed_call(RequiredTypes(unit, table, entry), {}, class_name);
  }
  // Always keep data members, which determine the layout, and members that run without being named, like constructors.
  const bool is_named_function = member.form == Form::kFunction && member.has_type && !member.name.is_operator;
  const bool is_constant = member.form == Form::kVariable && has_specifier(unit, member, {"constexpr"});
  const bool is_type = member.form == Form::kClass || member.form == Form::kAlias;
  const bool is_using = member.form == Form::kUsing && !member.name.is_operator && !gives_constructor(unit, member);
  if ((!is_named_function && !is_constant && !is_type && !is_using) || defines_variable(unit, member)) return kAlways;
  // A member hides base members of the same name, so dropping it could change a call that the member cannot even match.
  const bool may_hide = reach != Reach::kLikely && table.may_have_bases(class_name);

  const Scope any_class = has_specifier(unit, member, {"friend"}) ? kMentioned : kMember;
  Condition names;
  for (const Word name : declared_names(unit, member)) {
    names.push_back(symbol(any_class, name));
    names.push_back(symbol(class_scope(class_name), name));
    const bool is_method = is_named_function && !has_specifier(unit, member, {"static"});
    if (!is_method || may_hide) names.push_back(symbol(kMemberNotCalled, name));
    if (is_type || is_using) names.push_back(symbol(kMemberType, name));
    if (!needs_arguments(unit, member) || may_hide) names.push_back(symbol(kMemberCalledBare, name));
    // A function can override another without `virtual` or `override`.
    const bool may_override = is_named_function && !is_virtual(unit, member) && table.may_have_bases(class_name);
    if (may_override && table.may_be_polymorphic(class_name)) names.push_back(symbol(kVirtual, name));
  }
  return {{names}};
}

}  // namespace kilnjit::pruner
