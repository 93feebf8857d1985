#include "pruner/symbol_table.h"

#include <algorithm>
#include <stdexcept>

namespace kilnjit::pruner {

void add_unique(Scopes& scopes, const Scopes& more) {
  for (const Scope scope : more) {
    if (std::ranges::find(scopes, scope) == scopes.end()) scopes.push_back(scope);
  }
}

SymbolTable::SymbolTable(const Unit& unit) : unit_(unit) {
  namespaces.push_back({kGlobal, 0, false, {}, {}});
  read_scope(unit.all, kGlobal);
}

void SymbolTable::read_scope(Range range, Scope scope) {
  for (Position at = range.begin; at < range.end;) {
    if (unit_.is(at, ";")) {
      ++at;
      continue;
    }
    const bool is_alias = unit_.is(at, "namespace") && unit_.is(at + 2, "=");
    if (unit_.is(unit_.is(at, "inline") ? at + 1 : at, "namespace") && !is_alias) {
      at = read_namespace(at, scope);
      continue;
    }
    if (unit_.is(at, "extern") && unit_.kind(at + 1) == Kind::kLiteral && unit_.is(at + 2, "{")) {
      blocks.push_back({{at, at + 3}, false});
      const Position end = unit_.after(at + 2);
      read_scope({at + 3, end - 1}, scope);
      at = end;
      continue;
    }
    Declaration declaration = read_declaration(unit_, at, range.end);
    at = declaration.range.end;
    add_entry(std::move(declaration), scope);
  }
}

Position SymbolTable::read_namespace(Position begin, Scope scope) {
  bool is_inline = false;
  bool is_named = false;
  bool is_new = false;
  Position at = begin;
  for (; !unit_.is(at, "{"); at = skip_attributes(unit_, at + 1)) {
    if (unit_.is(at, "inline")) {
      is_inline = true;
    } else if (unit_.is_identifier(at)) {
      scope = enter(scope, unit_.word(at), is_inline, is_new);
      is_inline = false;
      is_named = true;
    } else if (!unit_.is_any(at, {"namespace", "::"})) {
      throw std::runtime_error("a namespace has no opening brace");
    }
  }
  if (!is_named) scope = enter(scope, 0, is_inline, is_new);
  blocks.push_back({{begin, at + 1}, is_new});
  read_scope({at + 1, unit_.after(at) - 1}, scope);
  return unit_.after(at);
}

Scope SymbolTable::enter(Scope parent, Word name, bool is_inline, bool& is_new) {
  // `namespace x {` can also reopen an x that is nested in an inline namespace of `parent`.
  Scopes searched = {parent};
  for (size_t index = 0; index < searched.size(); ++index) {
    if (const Scope* found = children_.find(symbol(searched[index], name))) return *found;
    if (name == 0) break;
    for (const Scope relative : namespaces[searched[index]].inline_relatives) {
      if (relative > searched[index]) searched.push_back(relative);  // A child has a higher number than its parent.
    }
  }
  const Scope scope = namespaces.size();
  namespaces.push_back({parent, name, name == 0 || namespaces[parent].is_anonymous, {}, {}});
  children_[symbol(parent, name)] = scope;
  if (is_inline || name == 0) namespaces[parent].nominated.push_back(scope);
  if (is_inline) {
    namespaces[parent].inline_relatives.push_back(scope);
    namespaces[scope].inline_relatives.push_back(parent);
  }
  visible_.clear();
  is_new = true;
  return scope;
}

void SymbolTable::add_entry(Declaration declaration, Scope scope) {
  const Position begin = declaration.range.begin;
  if (unit_.is(begin, "using") && unit_.is(begin + 1, "namespace")) {
    if (const auto name = read_name(unit_, begin + 2)) {
      add_unique(namespaces[scope].nominated, resolve_namespace(visible_from(scope), *name, name->parts.size()));
      visible_.clear();
    }
  }
  // Collect namespace aliases, even inside function bodies. Assume that every alias is visible everywhere.
  for (Position at = begin; at < declaration.range.end; ++at) {
    if (unit_.kind(at) == Kind::kKeyword && unit_.is(at, "namespace") && unit_.is(at + 2, "=")) {
      read_alias(at, visible_from(scope));
    }
  }

  entries.push_back({std::move(declaration), scope});
  add_symbols(entries.back());
}

void SymbolTable::add_symbols(const Entry& entry) {
  const Declaration& declaration = entry.declaration;
  const Form form = declaration.form;
  for (const Position other : declaration.other_names) {
    SymbolInfo& info = info_for(symbol(entry.scope, unit_.word(other)));
    info.has_other = true;
    info.may_be_typedef |= form == Form::kAlias;
  }
  if (declaration.name.parts.empty()) return;
  const Word name = unit_.word(declaration.name.last());
  if (declaration.is_class_definition()) classes_[name].push_back(&declaration);
  if (form == Form::kFunction) function_names_.insert(name);
  if (form == Form::kFunction || form == Form::kUsing) functions_[name].push_back(declaration.range.begin);
  if (declaration.name.parts.size() > 1 && form != Form::kUsing) return;
  SymbolInfo& info = info_for(symbol(entry.scope, name));
  const bool is_deduction_guide = form == Form::kFunction && !declaration.has_type;
  if (form == Form::kClass) {
    info.has_class = true;
    if (!info.definition && !declaration.body.empty()) info.definition = &entry;
  } else if (form == Form::kEnum) {
    info.has_enum = true;
    info.may_be_typedef = true;
  } else if (form == Form::kAlias || form == Form::kUsing) {
    if (!info.alias) info.alias = &entry;
    info.may_be_typedef = true;
  } else if (!is_deduction_guide) {
    info.has_other = true;
  }
}

void SymbolTable::read_alias(Position keyword, const Scopes& visible) {
  const auto name = read_name(unit_, keyword + 3);
  if (!name) return;
  Scopes targets = resolve_namespace(visible, *name, name->parts.size());
  if (targets.empty()) {
    // The target may be visible through a local `using namespace`, so accept any namespace with the right name.
    for (Scope scope = 0; scope < namespaces.size(); ++scope) {
      if (namespaces[scope].name == unit_.word(name->last())) targets.push_back(scope);
    }
  }
  add_unique(aliases_[unit_.word(keyword + 1)], targets);
}

const Scopes& SymbolTable::visible_from(Scope scope) {
  Scopes& visible = visible_[scope];
  if (visible.empty()) {
    Scopes enclosing = {scope};
    while (enclosing.back() != kGlobal) enclosing.push_back(namespaces[enclosing.back()].parent);
    visible = with_nominated(std::move(enclosing));
  }
  return visible;
}

Scopes SymbolTable::with_nominated(Scopes scopes) const {
  for (size_t index = 0; index < scopes.size(); ++index) add_unique(scopes, namespaces[scopes[index]].nominated);
  return scopes;
}

Scopes SymbolTable::namespaces_named(const Scopes& searched, Word name) const {
  Scopes found;
  for (const Scope scope : searched) {
    if (const Scope* child = children_.find(symbol(scope, name))) found.push_back(*child);
  }
  if (const auto alias = aliases_.find(name); alias != aliases_.end()) add_unique(found, alias->second);
  return found;
}

Scopes SymbolTable::resolve_namespace(const Scopes& visible, const Name& name, size_t count) const {
  Scopes found = name.is_global ? Scopes{kGlobal} : visible;
  for (size_t index = 0; index < count; ++index) {
    found = namespaces_named(with_nominated(found), unit_.word(name.parts[index].identifier));
  }
  return found;
}

Scopes SymbolTable::scopes_to_search(Scope scope, const Name& name, size_t index) {
  return with_nominated(resolve_namespace(visible_from(scope), name, index));
}

const SymbolInfo* SymbolTable::info_of(Symbol wanted) const {
  const auto* found = info_by_symbol_.find(wanted);
  return found ? *found : nullptr;
}

bool SymbolTable::could_be_type(const Scopes& searched, Word name) const {
  return std::ranges::any_of(searched, [&](Scope scope) {
    const SymbolInfo* info = info_of(symbol(scope, name));
    return info && (info->has_class || info->may_be_typedef);
  });
}

SymbolInfo& SymbolTable::info_for(Symbol wanted) {
  SymbolInfo*& info = info_by_symbol_[wanted];
  if (!info) info = &infos_.emplace_back();
  return *info;
}

std::span<const Position> SymbolTable::functions_named(Word name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? std::span<const Position>() : found->second;
}

bool SymbolTable::may_have_bases(Word class_name) const {
  const auto found = classes_.find(class_name);
  return found == classes_.end() || std::ranges::any_of(found->second, &Declaration::has_bases);
}

bool SymbolTable::may_have_device_members(Word class_name) const {
  const auto has_any = [&](const Declaration* definition) { return has_cuda_attribute(unit_, definition->body); };
  const auto found = classes_.find(class_name);
  return found == classes_.end() || std::ranges::any_of(found->second, has_any);
}

bool SymbolTable::may_be_polymorphic(Word class_name) {
  if (const auto known = is_polymorphic_.find(class_name); known != is_polymorphic_.end()) return known->second;
  is_polymorphic_[class_name] = true;  // Stays true for an unknown class, and ends recursion through a cycle.
  const auto found = classes_.find(class_name);
  if (found == classes_.end()) return true;
  for (const Declaration* definition : found->second) {
    if (unit_.contains(definition->body, "virtual")) return true;
    if (!definition->has_bases) continue;
    if (definition->is_template) return true;
    // Any name in the base clause may be a base, unless `::` follows it.
    for (Position at = definition->name.end; at < definition->body.begin; ++at) {
      const bool may_be_base = unit_.is_identifier(at) && !unit_.is(at, "final") && !unit_.is(at + 1, "::");
      if (unit_.is(at, "decltype") || (may_be_base && may_be_polymorphic(unit_.word(at)))) return true;
    }
  }
  return is_polymorphic_[class_name] = false;
}

Scope SymbolTable::outermost(Scope scope) const {
  while (namespaces[scope].parent != kGlobal) scope = namespaces[scope].parent;
  return scope;
}

}  // namespace kilnjit::pruner
