#include "pruner/required_types.h"

#include <algorithm>

#include "pruner/stubs.h"

namespace kilnjit::pruner {

constexpr int kMaxAliasDepth = 8;

void RequiredTypes::add_for_template_arguments(Rule& rule) const {
  for (const Name::Part& part : entry_.declaration.name.parts) {
    for (const Range argument : split_list(unit_, part.arguments)) {
      const Range base = base_required_by(argument);
      add_for_type(base.empty() ? argument : base, Conversions::kIgnored, rule);
    }
  }
}

void RequiredTypes::add_for_parameters(Conversions conversions, Rule& rule) const {
  for (const Range parameter : split_list(unit_, entry_.declaration.parameters)) {
    add_for_type(parameter, conversions, rule);
  }
}

void RequiredTypes::add_for_signature(Rule& rule) const {
  add_for_parameters(Conversions::kIgnored, rule);
  const Name& name = entry_.declaration.name;
  if (name.is_operator) add_for_type({name.last() + 1, name.end}, Conversions::kIgnored, rule);
}

void RequiredTypes::add_for_class(size_t part_of_name, Rule& rule) const {
  Condition symbols = symbols_of(entry_.scope, entry_.declaration.name, part_of_name);
  const auto is_class = [&](Symbol candidate) { return table_.info_of(candidate)->is_class_or_enum(); };
  if (!symbols.empty() && (is_extern_template() || std::ranges::all_of(symbols, is_class))) rule.push_back(symbols);
}

bool RequiredTypes::takes_anything() const {
  const Declaration& function = entry_.declaration;
  if (!function.is_template || function.name.is_operator || function.form != Form::kFunction) return false;
  for (Position at = function.template_parameters.begin; at < function.signature_end(); ++at) {
    if (unit_.is_any(at, {"requires", "decltype"}) || unit_.spelling(at).find("enable_if") != std::string::npos)
      return false;
  }
  const std::vector<Range> parameters = split_list(unit_, function.parameters);
  return !parameters.empty() && std::ranges::all_of(parameters, [&](Range parameter) {
    const Position type = unit_.is(parameter.begin, "const") ? parameter.begin + 1 : parameter.begin;
    return is_template_parameter(function, type) && !unit_.is_any(type + 1, {"::", "<"});
  });
}

void RequiredTypes::add_for_type(Range type, Conversions conversions, Rule& rule) const {
  Position start = type.begin;
  while (unit_.is_any(start, {"const", "volatile"})) ++start;
  const auto name = read_name(unit_, start);
  if (!name || name->is_operator || name->end > type.end) return;
  for (Position at = name->end; at < type.end; ++at) {
    if (!unit_.is_identifier(at) && !unit_.is_any(at, {"const", "&", "&&", "*"})) return;
  }
  if (is_template_parameter(entry_.declaration, name->parts.front().identifier)) return;
  Condition symbols = is_extern_template() ? symbols_of(entry_.scope, *name, name->parts.size() - 1)
                                           : types_behind(entry_.scope, *name, 0);
  if (symbols.empty()) return;
  if (conversions == Conversions::kIgnored || needs_own_class(type, *name, conversions)) {
    rule.push_back(std::move(symbols));
    add_for_arguments_of(*name, rule);
    return;
  }
  const bool is_nested_class = symbols_of(entry_.scope, *name, name->parts.size() - 1).empty();
  const bool takes_null = unit_.contains({name->end, type.end}, "*");
  if (conversions != Conversions::kFromValues || is_nested_class || takes_null) return;
  Condition alternatives = symbols;
  for (const Symbol target : symbols) {
    const ConversionSources& sources = sources_of(target);
    if (sources.has_anything) return;
    append(alternatives, sources.classes);
  }
  rule.push_back(std::move(alternatives));
}

// Say whether a parameter allows no conversion, so that the argument must have the parameter's class or a derived one.
bool RequiredTypes::needs_own_class(Range type, const Name& name, Conversions conversions) const {
  const bool is_const = unit_.is(type.begin, "const") || unit_.contains({name.end, type.end}, "const");
  if (!is_const && unit_.is(name.end, "&") && conversions != Conversions::kFromAnything) return true;
  const auto is_alias = [&](Symbol candidate) { return table_.info_of(candidate)->alias; };
  if (std::ranges::any_of(symbols_of(entry_.scope, name, name.parts.size() - 1), is_alias)) return false;
  return conversions != Conversions::kWithoutDeduction && is_deduced(name);
}

// Say whether one of the type's arguments is just a template parameter, as in `deque<T>` and `tuple<Ts...>`.
bool RequiredTypes::is_deduced(const Name& type) const {
  return std::ranges::any_of(split_list(unit_, type.parts.back().arguments), [&](Range argument) {
    const bool is_one_name = argument.end == argument.begin + (unit_.is(argument.end - 1, "...") ? 2 : 1);
    return is_one_name && is_template_parameter(entry_.declaration, argument.begin);
  });
}

// To *require* a type is to add a condition to `rule`: keep the declaration only if kept code uses that type.
// This function requires a type's template arguments too, so `vector<Foo>` requires `Foo`.
void RequiredTypes::add_for_arguments_of(const Name& type, Rule& rule) const {
  const Condition symbols = symbols_of(entry_.scope, type, type.parts.size() - 1);
  const auto alias_of = [&](Symbol candidate) { return table_.info_of(candidate)->alias; };
  if (std::ranges::none_of(symbols, alias_of)) {
    for (const Range argument : split_list(unit_, type.parts.back().arguments)) {
      add_for_type(argument, Conversions::kIgnored, rule);
    }
    return;
  }
  // The name could mean any of several aliases, and a Rule cannot say "all the types of alias A, or all those of B". So
  // take one type per alias, and require any one of these. Requiring fewer types is safe: it can only keep more code.
  Condition alternatives;
  for (const Symbol candidate : symbols) {
    const Entry* alias = alias_of(candidate);
    if (!alias || alias->declaration.form != Form::kAlias || alias->declaration.is_template) return;
    const Declaration& declaration = alias->declaration;
    if (declaration.range.begin >= entry_.declaration.range.begin) return;  // Earlier aliases only, so recursion ends.
    Rule behind;
    RequiredTypes(unit_, table_, *alias)
        .add_for_type({declaration.name.end + 1, declaration.range.end - 1}, Conversions::kIgnored, behind);
    if (behind.empty()) return;
    append(alternatives, behind.back());
  }
  if (!alternatives.empty()) rule.push_back(std::move(alternatives));
}

const ConversionSources& RequiredTypes::sources_of(Symbol type) const {
  const SymbolInfo& info = *table_.info_of(type);
  if (info.sources) return *info.sources;
  ConversionSources& sources = info.sources.emplace();
  if (info.alias || info.has_enum) return sources;  // The caller handles an alias's targets separately.
  sources.has_anything = !info.definition || info.definition->declaration.is_template;
  if (sources.has_anything) return sources;

  const Declaration& definition = info.definition->declaration;
  const std::vector<ClassMember> members = read_members(unit_, definition);
  for (const ClassMember& member : members) {
    const Declaration& constructor = member.declaration;
    if (may_hide_constructor(unit_, definition, constructor)) sources.has_anything = true;
    if (!gives_constructor(unit_, constructor) || !is_converting(constructor)) continue;
    // Implicit conversions do not chain, so the value being converted must already have the first parameter's type.
    Rule required;
    const std::vector<Range> parameters = split_list(unit_, constructor.parameters);
    if (!parameters.empty() && !unit_.contains(parameters[0], "*") && !names_member_type(members, parameters[0])) {
      const Entry entry = {constructor, info.definition->scope};
      RequiredTypes(unit_, table_, entry)
          .add_for_type(without_default(unit_, parameters[0]), Conversions::kIgnored, required);
    }
    if (required.empty()) sources.has_anything = true;
    if (!required.empty()) append(sources.classes, required.back());
  }
  return sources;
}

// Say whether a constructor converts implicitly. Even a private one does: access is checked after overload resolution.
bool RequiredTypes::is_converting(const Declaration& constructor) const {
  if (constructor.form == Form::kUsing) return true;
  const Range parameters = constructor.parameters;
  const std::vector<Range> list = split_list(unit_, parameters);
  const bool needs_two = list.size() > 1 && !unit_.contains(list[1], "=") && !unit_.contains(parameters, "...");
  const bool is_explicit = has_specifier(unit_, constructor, {"explicit"}) && !has_specifier(unit_, constructor, {"("});
  return !parameters.empty() && !needs_two && !is_explicit;
}

// Say whether the text names a member type of the class. A member type hides any outer class of the same name.
bool RequiredTypes::names_member_type(const std::vector<ClassMember>& members, Range text) const {
  return std::ranges::any_of(members, [&](const ClassMember& member) {
    const Form form = member.declaration.form;
    if (form == Form::kFunction || form == Form::kVariable || unit_.is(member.declaration.range.begin, "friend"))
      return false;
    const auto is_named = [&](Word name) { return unit_.contains(text, unit_.text_of(name)); };
    return std::ranges::any_of(declared_names(unit_, member.declaration), is_named);
  });
}

// Return `Base` for the argument `enable_if_t<is_base_of_v<Base, T>>`, and otherwise an empty range.
Range RequiredTypes::base_required_by(Range argument) const {
  for (const std::string_view expected : {"enable_if_t", "is_base_of_v"}) {
    const auto name = read_name(unit_, argument.begin);
    if (!name || name->end != argument.end || !unit_.is(name->last(), expected)) return {};
    const std::vector<Range> arguments = split_list(unit_, name->parts.back().arguments);
    if (arguments.empty()) return {};
    argument = arguments.front();
  }
  return argument;
}

// Return the symbols that one part of a name could mean. Return none if an earlier part is not a namespace.
Condition RequiredTypes::symbols_of(Scope scope, const Name& name, size_t index) const {
  Condition symbols;
  for (const Scope home : table_.scopes_to_search(scope, name, index)) {
    const Symbol candidate = symbol(home, unit_.word(name.parts[index].identifier));
    if (table_.info_of(candidate)) symbols.push_back(candidate);
  }
  return symbols;
}

// Return the classes and enums that a name could mean, following aliases. Return none if it could mean anything else.
Condition RequiredTypes::types_behind(Scope scope, const Name& name, int depth) const {
  const size_t last = name.parts.size() - 1;
  const Condition symbols = symbols_of(scope, name, last);
  if (symbols.empty() && last > 0) {
    // For a nested class `Outer::Inner`, require Outer: Inner cannot be used without it.
    const Condition outer = symbols_of(scope, name, last - 1);
    const Word nested = unit_.word(name.parts[last].identifier);
    return outer.size() == 1 && has_nested_class(outer[0], nested) ? outer : Condition{};
  }
  Condition types;
  for (const Symbol candidate : symbols) {
    const SymbolInfo& info = *table_.info_of(candidate);
    if (info.has_other) return {};
    types.push_back(candidate);
    if (!info.alias) continue;
    const Declaration& alias = info.alias->declaration;
    const auto target = alias.form == Form::kUsing ? alias.name : read_name(unit_, alias.name.end + 1);
    if (!target || target->end != alias.range.end - 1 || depth == kMaxAliasDepth) return {};
    if (is_template_parameter(alias, target->parts.front().identifier)) return {};
    const Condition behind = types_behind(info.alias->scope, *target, depth + 1);
    if (behind.empty()) return {};
    append(types, behind);
  }
  return types;
}

bool RequiredTypes::has_nested_class(Symbol outer, Word name) const {
  const Entry* definition = table_.info_of(outer)->definition;
  if (!definition || definition->declaration.is_template) return false;
  const Range body = definition->declaration.body;
  for (Position at = body.begin + 1; at < body.end; at = unit_.after(at)) {
    const bool is_defined_here = unit_.is_any(at - 1, {"class", "struct", "enum"}) && unit_.is_any(at + 1, {"{", ":"});
    if (unit_.word(at) == name && is_defined_here) return true;
  }
  return false;
}

bool RequiredTypes::is_template_parameter(const Declaration& declaration, Position name) const {
  const Range list = declaration.template_parameters;
  for (Position parameter = list.begin; parameter < list.end; ++parameter) {
    if (!unit_.is_identifier(parameter) || !unit_.is_any(parameter + 1, {",", ">", "="})) continue;
    if (unit_.word(parameter) == unit_.word(name)) return true;
  }
  return false;
}

// An `extern template` is always safe to drop, because the compiler then does the instantiation itself. So it is kept
// only if kept code uses every name in it, even a typedef's. Other declarations depend only on their classes and enums.
bool RequiredTypes::is_extern_template() const {
  return entry_.declaration.is_instantiation && unit_.is(entry_.declaration.range.begin, "extern");
}

}  // namespace kilnjit::pruner
