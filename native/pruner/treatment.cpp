#include "pruner/treatment.h"

#include "pruner/bodies.h"
#include "pruner/rules.h"

namespace kilnjit::pruner {

Treatments::Treatments(Unit& unit, Outline& outline, const Request& request)
    : unit_(unit), outline_(outline), request_(request) {
  if (request.purpose == Purpose::kKernels || request.purpose == Purpose::kNamedKernels) {
    host_only_ = needed_only_by_name(unit, outline, request.purpose == Purpose::kNamedKernels);
  } else if (request.purpose == Purpose::kDeviceCode && !request.keeps_all_bodies) {
    host_only_ = host_only_functions(unit, outline);
    for (const Entry& entry : outline.entries) {
      const Declaration& function = entry.declaration;
      if (function.form == Form::kFunction && runs_on_device(unit, function))
        device_functions_.insert(word_of(unit, function.name));
    }
  }
  for (const Support& support : request.supports) {
    if (may_disagree_with(unit, support)) continue;
    usable_support[support.name] = false;
    supports_.push_back(&support);
  }
}

bool Treatments::is_root(const Entry& entry) const {
  const Declaration& declaration = entry.declaration;
  if (request_.supported_files.empty() || !unit_.is_library(declaration.range.begin)) {
    const bool is_librarys_host_variable = declaration.form == Form::kVariable &&
                                           !unit_.has_users_text(declaration.range) &&
                                           !has_cuda_attribute(unit_, declaration.range);
    const bool is_for_device = request_.purpose != Purpose::kPlain && request_.purpose != Purpose::kHostCode;
    if (is_librarys_host_variable && is_for_device) return false;
    return pruner::is_root(unit_, outline_, entry) && !host_only_.entries.contains(&entry);
  }
  // A support unit must not run the libraries' initializers a second time, so it has no variable as a root.
  if (declaration.form == Form::kOther) return true;
  if (!is_in(request_.whole_files, entry)) return false;
  const bool is_plain_class = declaration.form == Form::kClass && !declaration.is_template;
  return is_plain_class || can_be_supported({declaration, entry, nullptr, false, false});
}

bool Treatments::is_wholly_supported(const Entry& entry, const Declaration& member) const {
  return !member.is_template && is_in(request_.whole_files, entry);
}

Treatment Treatments::of(const Found& found) {
  const Declaration& declaration = found.declaration;
  const bool has_choice = can_lose_body(unit_, declaration);
  if (is_guessing()) {
    const Treatment treatment = has_choice ? of_called(found) : Treatment::kWhole;
    if (stage_ == Stage::kGuess) guessed_[declaration.range.begin] = treatment;
    return treatment;
  }
  if (const auto guess = guessed_.find(declaration.range.begin); guess != guessed_.end()) return guess->second;
  const bool is_instantiation = declaration.is_instantiation && unit_.is(declaration.range.begin, "template");
  if (is_instantiation) return Treatment::kNotInstantiated;
  if (!has_choice) return Treatment::kWhole;
  // No linker would report a kernel that the host code launches and the device code lacks.
  const bool is_kernel = has_attribute(unit_, declaration, {"global"});
  return is_kernel && request_.purpose != Purpose::kNamedKernels ? of_called(found) : Treatment::kDeclared;
}

bool Treatments::is_only_candidate(const Declaration& function) const {
  if (is_guessing() || function.form != Form::kFunction || guessed_.contains(function.range.begin)) return false;
  return (function.body.empty() || can_lose_body(unit_, function)) && !has_attribute(unit_, function, {"global"});
}

Treatment Treatments::of_called(const Found& function) {
  const Declaration& declaration = function.declaration;
  const bool empties_device_code = request_.purpose == Purpose::kHostCode && !request_.keeps_all_bodies;
  if (empties_device_code && declaration.has_type && runs_only_on_device(unit_, declaration))
    return Treatment::kEmptied;
  if (is_unneeded_on_device(function)) return Treatment::kDeclared;
  if (!can_be_supported(function)) return Treatment::kWhole;

  const Fingerprint fingerprint =
      fingerprint_of(unit_, outline_, declaration, function.entry.scope, function.enclosing);
  for (const Support* support : supports_) {
    if (!support->functions.contains(fingerprint)) continue;
    usable_support[support->name] = true;
    return Treatment::kDeclared;
  }
  if (stage_ == Stage::kSupported && is_in(request_.supported_files, function.entry)) {
    supported_functions.insert(fingerprint);
    return Treatment::kDeclared;
  }
  return supported_functions.contains(fingerprint) ? Treatment::kEmitted : Treatment::kWhole;
}

bool Treatments::is_in(const std::set<std::string>& files, const Entry& entry) const {
  const std::string_view path = unit_.markers[unit_.tokens[entry.declaration.range.begin].marker].quoted_file;
  return std::ranges::any_of(files, [&](const std::string& part) { return path.find(part) != path.npos; });
}

bool Treatments::can_be_supported(const Found& function) const {
  if (runs_on_device(unit_, function.declaration)) return false;
  if (function.is_in_template || outline_.namespaces[function.entry.scope].is_anonymous) return false;
  if (unit_.has_users_text(function.declaration.range)) return false;
  return can_be_compiled_apart(unit_, function.declaration, function.is_in_class);
}

bool Treatments::is_unneeded_on_device(const Found& function) const {
  const Declaration& declaration = function.declaration;
  const bool is_generic = function.is_in_template || is_template(unit_, declaration);
  if (!(is_generic ? host_only_.has_library_templates : host_only_.has_library_functions)) return false;
  if (unit_.has_users_text(declaration.range) || runs_on_device(unit_, declaration)) return false;
  if (function.is_in_class) return true;
  // An earlier declaration can make it a device function, as CUDA's headers do for those of <cmath> and <new>.
  const auto& parts = declaration.name.parts;
  if (parts.size() > 1) return !outline_.may_have_device_members(unit_.word(parts[parts.size() - 2].identifier));
  return !device_functions_.contains(unit_.word(parts[0].identifier));
}

}  // namespace kilnjit::pruner
