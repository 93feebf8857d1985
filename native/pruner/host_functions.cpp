#include "pruner/host_functions.h"

#include <algorithm>
#include <utility>

#include "pruner/bodies.h"

namespace kilnjit::pruner {
namespace {

bool is_named_function(const Declaration& declaration) {
  return declaration.form == Form::kFunction && !declaration.name.is_operator && declaration.name.parts.size() == 1;
}

// A declaration is *sensitive* if using it in host code could change the device code.
bool is_sensitive(const Unit& unit, const SymbolTable& table, const Entry& entry) {
  const Declaration& declaration = entry.declaration;
  if (has_attribute(unit, declaration, {"global"})) {
    const bool is_private =
        table.namespaces[entry.scope].is_anonymous || has_specifier(unit, declaration, {"static", "inline"});
    return is_template(unit, declaration) || is_private;
  }
  // Only device code can call a device function, or the device methods of a class.
  if (declaration.form == Form::kFunction && has_attribute(unit, declaration, {"device"})) return false;
  return declaration.form != Form::kClass && has_cuda_attribute(unit, declaration.range);
}

// Say whether a library has kernels, as Thrust has. Any call into the library might instantiate one.
bool has_library_kernel(const Unit& unit) {
  for (Position at = unit.all.begin; at < unit.all.end; ++at) {
    if (unit.kind(at) == Kind::kAttribute && unit.is(at + 3, "global") && unit.is_library(at)) return true;
  }
  return false;
}

// Return the user's declarations that are sensitive, or name one that is. Return nothing if they cannot all be found.
std::optional<std::unordered_set<const Entry*>> sensitive_entries(const Unit& unit, const SymbolTable& table) {
  std::unordered_map<Word, std::vector<const Entry*>> users_of;
  std::vector<const Entry*> pending;
  for (const Entry& entry : table.entries) {
    const Range range = entry.declaration.range;
    if (!unit.has_users_text(range)) continue;
    if (is_sensitive(unit, table, entry)) pending.push_back(&entry);
    for (Position at = range.begin; at < range.end; ++at) {
      if (unit.is_identifier(at)) users_of[unit.word(at)].push_back(&entry);
    }
  }
  std::unordered_set<const Entry*> found;
  while (!pending.empty()) {
    const Entry* entry = pending.back();
    pending.pop_back();
    if (!found.insert(entry).second) continue;
    const Declaration& declaration = entry->declaration;
    // An operator or a class's member can be used without being named, so its users cannot be found.
    if (!is_named_function(declaration) && declaration.form != Form::kVariable) return std::nullopt;
    for (const Word name : declared_names(unit, declaration)) {
      std::ranges::copy(std::exchange(users_of[name], {}), std::back_inserter(pending));
    }
  }
  return found;
}

// Say whether this is a host template. A library's template or a range-for can instantiate one without naming it.
bool is_generic_host_code(const Unit& unit, const Declaration& declaration) {
  if (runs_only_on_device(unit, declaration) && declaration.form == Form::kFunction) return false;
  return is_template(unit, declaration) || has_generic_lambda(unit, declaration.range);
}

}  // namespace

HostOnly needed_only_by_name(const Unit& unit, const SymbolTable& table, bool includes_device_functions) {
  HostOnly result;
  for (const Entry& entry : table.entries) {
    const Declaration& declaration = entry.declaration;
    if (declaration.name.is_operator || declaration.name.parts.empty()) continue;
    const bool has_suitable_form = declaration.form == Form::kFunction || declaration.form == Form::kVariable ||
                                   declaration.form == Form::kClass || declaration.form == Form::kAlias;
    const bool is_host_code = has_suitable_form && !has_cuda_attribute(unit, declaration.range);
    if (is_host_code || (includes_device_functions && declaration.form == Form::kFunction))
      result.entries.insert(&entry);
  }
  return result;
}

HostOnly host_only_functions(const Unit& unit, const SymbolTable& table) {
  if (has_library_kernel(unit)) return {};
  HostOnly result;
  result.has_library_functions = true;
  const auto sensitive = sensitive_entries(unit, table);
  if (!sensitive) return result;
  const auto is_generic = [&](const Entry* entry) { return is_generic_host_code(unit, entry->declaration); };
  if (std::ranges::any_of(*sensitive, is_generic)) return result;
  result.has_library_templates = true;
  for (const Entry& entry : table.entries) {
    const Declaration& declaration = entry.declaration;
    if (unit.is_library(declaration.range.begin) || sensitive->contains(&entry)) continue;
    const bool is_plain = is_named_function(declaration) && !is_template(unit, declaration);
    if (is_plain && !has_cuda_attribute(unit, declaration.range)) result.entries.insert(&entry);
  }
  return result;
}

}  // namespace kilnjit::pruner
