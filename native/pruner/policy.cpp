#include "pruner/policy.h"

#include <utility>

#include "pruner/rules.h"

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
  // Only device code can call a device function or a device method, so such a function or class is not sensitive.
  if (declaration.form == Form::kFunction && has_attribute(unit, declaration, {"device"})) return false;
  return declaration.form != Form::kClass && has_cuda_attribute(unit, declaration.range);
}

// Say whether any library declares kernels, as Thrust does. If so, any library call might instantiate a kernel.
bool has_library_kernel(const Unit& unit) {
  for (Position at = unit.all.begin; at < unit.all.end; ++at) {
    if (unit.kind(at) == Kind::kAttribute && unit.is(at + 3, "global") && unit.is_library(at)) return true;
  }
  return false;
}

// Return the user's sensitive declarations and all that use them, even indirectly. Return nullopt if that is unknown.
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
    // An operator or a class's member can be used without being named, so its uses cannot be traced.
    if (!is_named_function(declaration) && declaration.form != Form::kVariable) return std::nullopt;
    for (const Word name : declared_names(unit, declaration)) append(pending, std::exchange(users_of[name], {}));
  }
  return found;
}

// Say whether this is a template in host code. Library templates and range-for can instantiate one without naming it.
bool is_generic_host_code(const Unit& unit, const Declaration& declaration) {
  if (runs_only_on_device(unit, declaration) && declaration.form == Form::kFunction) return false;
  return is_template(unit, declaration) || has_generic_lambda(unit, declaration.range);
}

// For a binary that holds only kernels, return the declarations that can be dropped unless kept code names them.
// These are the declarations without device code, plus all functions if `includes_device_functions` is set.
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

// Find the host functions that cannot affect device code. The device compiler need not see their bodies. Host code can
// affect device code in three ways: by instantiating a kernel, by defining a device lambda, or by being the only user
// of a private (static, inline or anonymous) kernel or a device variable.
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

}  // namespace

Policy::Policy(Unit& unit, SymbolTable& table, const Options& options) : unit_(unit), table_(table), options_(options) {
  if (options.wants_only_kernels()) {
    host_only_ = needed_only_by_name(unit, table, options.purpose == Purpose::kNamedKernels);
  } else if (options.purpose == Purpose::kDeviceCode && !options.keeps_all_bodies) {
    host_only_ = host_only_functions(unit, table);
    for (const Entry& entry : table.entries) {
      const Declaration& function = entry.declaration;
      if (function.form == Form::kFunction && runs_on_device(unit, function))
        device_functions_.insert(word_of(unit, function.name));
    }
  }
  for (const Support& support : options.supports) {
    if (may_disagree_with(unit, support)) continue;
    usable_support[support.name] = false;
    supports_.push_back(&support);
  }
}

bool Policy::is_root(const Entry& entry) const {
  const Declaration& declaration = entry.declaration;
  if (options_.supported_files.empty() || !unit_.is_library(declaration.range.begin)) {
    const bool is_library_host_variable = declaration.form == Form::kVariable &&
                                          !unit_.has_users_text(declaration.range) &&
                                          !has_cuda_attribute(unit_, declaration.range);
    const bool is_for_device = options_.purpose != Purpose::kPlain && options_.purpose != Purpose::kHostCode;
    if (is_library_host_variable && is_for_device) return false;
    return pruner::is_root(unit_, table_, entry) && !host_only_.entries.contains(&entry);
  }
  // The output is a support unit: shared inline functions, linked beside the user's code (support.h). It must not run
  // the libraries' initializers a second time, so no variable is a root (a declaration kept even if nothing names it).
  if (declaration.form == Form::kOther) return true;
  if (!is_in(options_.whole_files, entry)) return false;
  const bool is_plain_class = declaration.form == Form::kClass && !declaration.is_template;
  return is_plain_class || can_be_supported({declaration, entry, nullptr, false, false});
}

bool Policy::is_wholly_supported(const Entry& entry, const Declaration& member) const {
  return !member.is_template && is_in(options_.whole_files, entry);
}

BodyAction Policy::action_for(const Found& found) {
  const Declaration& declaration = found.declaration;
  const bool has_choice = can_lose_body(unit_, declaration);
  if (is_guessing()) {
    const BodyAction action = has_choice ? action_if_called(found) : BodyAction::kKeep;
    if (pass_ == Pass::kGuess) guessed_[declaration.range.begin] = action;
    return action;
  }
  if (const auto guess = guessed_.find(declaration.range.begin); guess != guessed_.end()) return guess->second;
  const bool is_instantiation = declaration.is_instantiation && unit_.is(declaration.range.begin, "template");
  if (is_instantiation) return BodyAction::kSkipInstantiation;
  if (!has_choice) return BodyAction::kKeep;
  // Keep a kernel's body even if it seems uncalled. The linker would not notice that its device code is missing.
  const bool is_kernel = has_attribute(unit_, declaration, {"global"});
  return is_kernel && options_.purpose != Purpose::kNamedKernels ? action_if_called(found) : BodyAction::kRemove;
}

bool Policy::is_unlikely_overload(const Declaration& function) const {
  if (is_guessing() || function.form != Form::kFunction || guessed_.contains(function.range.begin)) return false;
  return (function.body.empty() || can_lose_body(unit_, function)) && !has_attribute(unit_, function, {"global"});
}

BodyAction Policy::action_if_called(const Found& function) {
  const Declaration& declaration = function.declaration;
  const bool empties_device_code = options_.purpose == Purpose::kHostCode && !options_.keeps_all_bodies;
  if (empties_device_code && declaration.has_type && runs_only_on_device(unit_, declaration)) return BodyAction::kEmpty;
  if (is_unneeded_on_device(function)) return BodyAction::kRemove;
  if (!can_be_supported(function)) return BodyAction::kKeep;

  const Fingerprint fingerprint = fingerprint_of(unit_, table_, declaration, function.entry.scope, function.enclosing);
  for (const Support* support : supports_) {
    if (!support->functions.contains(fingerprint)) continue;
    usable_support[support->name] = true;
    return BodyAction::kRemove;
  }
  if (pass_ == Pass::kSupported && is_in(options_.supported_files, function.entry)) {
    supported_functions.insert(fingerprint);
    return BodyAction::kRemove;
  }
  return supported_functions.contains(fingerprint) ? BodyAction::kEmit : BodyAction::kKeep;
}

bool Policy::is_in(const std::set<std::string>& files, const Entry& entry) const {
  const std::string_view path = unit_.markers[unit_.tokens[entry.declaration.range.begin].marker].quoted_file;
  return std::ranges::any_of(files, [&](const std::string& part) { return path.find(part) != path.npos; });
}

bool Policy::can_be_supported(const Found& function) const {
  if (runs_on_device(unit_, function.declaration)) return false;
  if (function.is_in_template || table_.namespaces[function.entry.scope].is_anonymous) return false;
  if (unit_.has_users_text(function.declaration.range)) return false;
  return can_be_compiled_apart(unit_, function.declaration, function.is_in_class);
}

bool Policy::is_unneeded_on_device(const Found& function) const {
  const Declaration& declaration = function.declaration;
  const bool is_generic = function.is_in_template || is_template(unit_, declaration);
  if (!(is_generic ? host_only_.has_library_templates : host_only_.has_library_functions)) return false;
  if (unit_.has_users_text(declaration.range) || runs_on_device(unit_, declaration)) return false;
  if (function.is_in_class) return true;
  // An earlier declaration may have marked the function `__device__`, as CUDA's headers do for <cmath> and <new>.
  const Name& name = declaration.name;
  if (name.parts.size() > 1) return !table_.may_have_device_members(unit_.word(name.qualifier()));
  return !device_functions_.contains(unit_.word(name.last()));
}

}  // namespace kilnjit::pruner
