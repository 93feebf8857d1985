// After the pruner has dropped unused declarations, restores or replaces whatever the kept code needs to compile.
#include "pruner/completion.h"

#include <set>

namespace kilnjit::pruner {
namespace {

// `using c10::operator+;` compiles only if c10 declares an operator+, so keep the line only if that operator is kept.
void keep_using_operators(const Unit& unit, SymbolTable& table, Edits& edits) {
  std::set<std::pair<Scope, std::string>> declared;
  for (const Entry& entry : table.entries) {
    const Declaration& declaration = entry.declaration;
    if (!declaration.name.is_operator) continue;
    std::string spelling;
    for (Position at = declaration.name.last(); at < declaration.name.end; ++at) {
      spelling += unit.spelling(at);
    }
    const auto has_operator = [&](Scope source) { return declared.contains({source, spelling}); };
    if (is_using_operator(declaration)) {
      const Scopes sources = table.scopes_to_search(entry.scope, declaration.name, declaration.name.parts.size() - 1);
      if (std::ranges::any_of(sources, has_operator)) keep_range(edits, declaration.range);
    }
    if (edits[declaration.range.begin] != Edit::kDrop) declared.insert({entry.scope, spelling});
  }
}

// If kept code names a function whose first declaration was dropped, insert a placeholder there. The name must stay
// declared: even an uninstantiated template looks it up, and the declaration hides the same name in outer scopes.
void add_placeholders(const Unit& unit, const SymbolTable& table, const Worklist& worklist, Edits& edits) {
  std::unordered_set<Symbol> seen;
  for (const Entry& entry : table.entries) {
    const Declaration& function = entry.declaration;
    const Name& name = function.name;
    if (function.form != Form::kFunction || !function.has_type || name.is_operator || name.parts.size() != 1) continue;
    const Position identifier = name.parts[0].identifier;
    const Symbol declared = symbol(entry.scope, unit.word(identifier));
    if (!worklist.is_needed(declared)) continue;
    const bool is_first = seen.insert(declared).second;
    if (is_first && edits[identifier] == Edit::kDrop) edits[identifier] = Edit::kToPlaceholder;
  }
}

// Replace each dropped *tag* (a device constant used only for its type) with a variable of an empty struct. Kernels
// refer to device variables by their index in a table, so removing a variable would change the machine code.
// Host code registers each device variable by name, so it needs the tags too. There a tag looks like any other
// constant, so in host code replace every constant that was dropped from NVIDIA's libraries.
void add_empty_variables(const Unit& unit, const SymbolTable& table, bool is_host_code, Edits& edits) {
  for (const Entry& entry : table.entries) {
    const Declaration& variable = entry.declaration;
    if (edits[variable.range.begin] != Edit::kDrop || !is_plain_constant(unit, variable)) continue;
    const Position name = variable.name.last();
    const std::string_view library = unit.text_of(table.namespaces[table.outermost(entry.scope)].name);
    if (is_device_tag(unit, variable)) {
      edits[name] = Edit::kToEmptyDeviceVariable;
    } else if (is_host_code && (library == "cuda" || library == "thrust" || library == "cub")) {
      edits[name] = Edit::kToEmptyVariable;
    }
  }
}

void keep_blocks(const Unit& unit, const SymbolTable& table, Edits& edits) {
  // A nested block is listed after its parent. Go backwards, so that inner blocks are decided first.
  for (auto block = table.blocks.rbegin(); block != table.blocks.rend(); ++block) {
    const Position closing = unit.tokens[block->opening.end - 1].partner;
    if (closing < block->opening.end) {  // The block is never closed. Keep it, so that the compiler reports the error.
      keep_range(edits, block->opening);
      continue;
    }
    const auto is_dropped = [](Edit edit) { return edit == Edit::kDrop; };
    const bool is_empty = std::all_of(edits.begin() + block->opening.end, edits.begin() + closing, is_dropped);
    if (is_empty && !block->is_first) continue;
    keep_range(edits, block->opening);
    edits[closing] = Edit::kKeep;
  }
}

}  // namespace

bool is_using_operator(const Declaration& declaration) {
  return declaration.form == Form::kUsing && declaration.name.is_operator;
}

void complete(const Unit& unit, SymbolTable& table, const Worklist& worklist, bool is_host_code, Edits& edits) {
  for (const Entry& entry : table.entries) {
    if (entry.declaration.form == Form::kNamespaceReference) keep_range(edits, entry.declaration.range);
  }
  keep_using_operators(unit, table, edits);
  add_placeholders(unit, table, worklist, edits);
  add_empty_variables(unit, table, is_host_code, edits);
  keep_blocks(unit, table, edits);
}

}  // namespace kilnjit::pruner
