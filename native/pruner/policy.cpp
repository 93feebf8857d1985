#include "pruner/policy.h"

#include "pruner/bodies.h"
#include "pruner/rules.h"

namespace kilnjit::pruner {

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
  // A support unit must not run the libraries' initializers a second time, so no variable is a root.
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
  // Keep the body of a kernel: the linker would not report a launch of one that is missing from the device code.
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
  // An earlier declaration can make it a device function, as CUDA's headers do for those of <cmath> and <new>.
  const auto& parts = declaration.name.parts;
  if (parts.size() > 1) return !table_.may_have_device_members(unit_.word(parts[parts.size() - 2].identifier));
  return !device_functions_.contains(unit_.word(parts[0].identifier));
}

}  // namespace kilnjit::pruner
