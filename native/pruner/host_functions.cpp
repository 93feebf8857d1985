#include "pruner/host_functions.h"

#include <algorithm>

namespace kilnjit::pruner {
namespace {

// Say whether a CUDA attribute, such as `__attribute__((device))`, stands anywhere in the range.
bool has_cuda_attribute(const Unit& unit, Range range) {
  for (Position at = range.begin; at < range.end; ++at) {
    if (unit.kind(at) != Kind::kAttribute) continue;
    for (Position inner = at + 1; inner < unit.after(at + 1); ++inner) {
      if (unit.is_any(inner, {"global", "device", "constant", "managed"})) return true;
    }
  }
  return false;
}

bool mentions(const Unit& unit, Range range, const std::unordered_set<Word>& names) {
  for (Position at = range.begin; at < range.end; ++at) {
    if (names.contains(unit.word(at))) return true;
  }
  return false;
}

bool is_named_function(const Declaration& declaration) {
  return declaration.form == Form::kFunction && !declaration.name.is_operator && declaration.name.parts.size() == 1;
}

// Say whether a use of this declaration by host code could change the device code.
bool is_sensitive(const Unit& unit, const Outline& outline, const Entry& entry) {
  const Declaration& declaration = entry.declaration;
  if (has_attribute(unit, declaration, {"global"})) {
    const bool is_private =
        outline.namespaces[entry.scope].is_anonymous || has_specifier(unit, declaration, {"static", "inline"});
    return declaration.is_template || is_private;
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

}  // namespace

std::unordered_set<const Entry*> needed_only_by_name(const Unit& unit, const Outline& outline,
                                                     bool includes_device_functions) {
  std::unordered_set<const Entry*> entries;
  for (const Entry& entry : outline.entries) {
    const Declaration& declaration = entry.declaration;
    if (declaration.name.is_operator || declaration.name.parts.empty()) continue;
    if (includes_device_functions && declaration.form == Form::kFunction) entries.insert(&entry);
    const bool has_suitable_form = declaration.form == Form::kFunction || declaration.form == Form::kVariable ||
                                   declaration.form == Form::kClass || declaration.form == Form::kAlias;
    if (has_suitable_form && !has_cuda_attribute(unit, declaration.range)) entries.insert(&entry);
  }
  return entries;
}

std::unordered_set<const Entry*> host_only_functions(const Unit& unit, const Outline& outline) {
  if (has_library_kernel(unit)) return {};
  std::vector<const Entry*> harmless;
  for (const Entry& entry : outline.entries) {
    if (!unit.is_library(entry.declaration.range.begin)) harmless.push_back(&entry);
  }

  // Whatever names a sensitive declaration is sensitive too, so this repeats until it finds nothing more.
  std::unordered_set<Word> sensitive_names;
  while (true) {
    const auto found = std::ranges::find_if(harmless, [&](const Entry* entry) {
      return is_sensitive(unit, outline, *entry) || mentions(unit, entry->declaration.range, sensitive_names);
    });
    if (found == harmless.end()) break;
    const Declaration& declaration = (*found)->declaration;
    // An operator or a class's member can be used without being named, so its users cannot be found.
    if (!is_named_function(declaration) && declaration.form != Form::kVariable) return {};
    for (const Word name : declared_names(unit, declaration)) sensitive_names.insert(name);
    harmless.erase(found);
  }

  std::unordered_set<const Entry*> functions;
  for (const Entry* entry : harmless) {
    const Declaration& declaration = entry->declaration;
    const bool is_plain = is_named_function(declaration) && !declaration.is_template;
    if (is_plain && !has_cuda_attribute(unit, declaration.range)) functions.insert(entry);
  }
  return functions;
}

}  // namespace kilnjit::pruner
