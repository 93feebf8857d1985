#include "pruner/completion.h"

#include <set>

namespace kilnjit::pruner {
namespace {

void keep_namespace_references(const Outline& outline, Fates& fates) {
  for (const Entry& entry : outline.entries) {
    if (entry.declaration.form == Form::kNamespaceReference) keep_range(fates, entry.declaration.range);
  }
}

// `using c10::operator+;` is an error unless such an operator has been declared. So it stays only if one does.
void keep_using_operators(const Unit& unit, Outline& outline, Fates& fates) {
  std::set<std::pair<Scope, std::string>> declared;
  for (const Entry& entry : outline.entries) {
    const Declaration& declaration = entry.declaration;
    if (!declaration.name.is_operator) continue;
    std::string spelling;
    for (Position at = declaration.name.parts.back().identifier; at < declaration.name.end; ++at) {
      spelling += unit.spelling(at);
    }
    const auto has_operator = [&](Scope source) { return declared.contains({source, spelling}); };
    if (is_using_operator(declaration) && std::ranges::any_of(sources_of(outline, entry), has_operator)) {
      keep_range(fates, declaration.range);
    }
    if (fates[declaration.range.begin] != Fate::kDropped) declared.insert({entry.scope, spelling});
  }
}

// If kept code names a function whose first declaration was gated, a placeholder takes that one's place. A template
// must find the names that it calls, even if it is never instantiated, and the name must go on hiding outer ones.
void add_placeholders(const Unit& unit, const Outline& outline, const Worklist& worklist, Fates& fates) {
  std::unordered_set<Symbol> seen;
  for (const Entry& entry : outline.entries) {
    const Declaration& function = entry.declaration;
    const Name& name = function.name;
    if (function.form != Form::kFunction || !function.has_type || name.is_operator || name.parts.size() != 1) continue;
    const Position identifier = name.parts[0].identifier;
    const Symbol declared = symbol(entry.scope, unit.word(identifier));
    if (!worklist.is_needed(declared)) continue;
    const bool is_first = seen.insert(declared).second;
    if (is_first && fates[identifier] == Fate::kDropped) fates[identifier] = Fate::kBecomesPlaceholder;
  }
}

// Each device variable has a slot in a table, and kernels name a variable by the number of its slot. So a dropped tag
// is replaced by an empty variable, and the machine code stays the same. The host code registers each device variable
// by its name, but NVIDIA's libraries show it a plain constant. So each of those that is dropped gets a stand-in too.
void add_empty_variables(const Unit& unit, const Outline& outline, bool is_host_code, Fates& fates) {
  for (const Entry& entry : outline.entries) {
    const Declaration& variable = entry.declaration;
    if (fates[variable.range.begin] != Fate::kDropped || !is_plain_constant(unit, variable)) continue;
    const Position name = variable.name.parts.back().identifier;
    const std::string_view library = unit.text_of(outline.namespaces[outline.outermost(entry.scope)].name);
    if (is_device_tag(unit, variable)) {
      fates[name] = Fate::kBecomesEmptyDeviceVariable;
    } else if (is_host_code && (library == "cuda" || library == "thrust" || library == "cub")) {
      fates[name] = Fate::kBecomesEmptyVariable;
    }
  }
}

void keep_blocks(const Unit& unit, const Outline& outline, Fates& fates) {
  // A block comes after its parent, so going backwards decides each block before the one around it.
  for (auto block = outline.blocks.rbegin(); block != outline.blocks.rend(); ++block) {
    const Position closing = unit.tokens[block->opening.end - 1].partner;
    if (closing < block->opening.end) {  // The user has left the block open, which the compiler must see.
      keep_range(fates, block->opening);
      continue;
    }
    const auto is_dropped = [](Fate fate) { return fate == Fate::kDropped; };
    const bool is_empty = std::all_of(fates.begin() + block->opening.end, fates.begin() + closing, is_dropped);
    if (is_empty && !block->is_first) continue;
    keep_range(fates, block->opening);
    fates[closing] = Fate::kKept;
  }
}

}  // namespace

bool is_using_operator(const Declaration& declaration) {
  return declaration.form == Form::kUsing && declaration.name.is_operator;
}

Scopes sources_of(Outline& outline, const Entry& using_declaration) {
  const Name& name = using_declaration.declaration.name;
  const Scopes& visible = outline.visible_from(using_declaration.scope);
  return outline.with_nominated(outline.resolve_namespace(visible, name, name.parts.size() - 1));
}

void complete(const Unit& unit, Outline& outline, const Worklist& worklist, bool is_host_code, Fates& fates) {
  keep_namespace_references(outline, fates);
  keep_using_operators(unit, outline, fates);
  add_placeholders(unit, outline, worklist, fates);
  add_empty_variables(unit, outline, is_host_code, fates);
  keep_blocks(unit, outline, fates);
}

}  // namespace kilnjit::pruner
