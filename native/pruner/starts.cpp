#include "pruner/starts.h"

namespace kilnjit::pruner {

Starts::Starts(const Unit& unit, const Outline& outline, const Treatments& treatments) : by_name_(unit.word_count()) {
  for (const Entry& entry : outline.entries) {
    const Declaration& declaration = entry.declaration;
    if (declaration.form == Form::kNamespaceReference) continue;
    if (treatments.is_root(entry)) {
      roots.push_back(&entry);
      continue;
    }
    if (unit.has_users_text(declaration.range)) users_others.push_back(&entry);
    const bool is_member = declaration.name.parts.size() > 1 && declaration.form != Form::kUsing;
    const bool is_kept_by_name = !is_member || (declaration.form == Form::kFunction && declaration.has_type);
    if (declaration.name.is_operator || !is_kept_by_name) {
      always_offered.push_back(&entry);
    } else {
      for (const Word name : declared_names(unit, declaration)) by_name_[name].push_back(&entry);
    }
  }
}

std::span<const Entry* const> Starts::offered_with(Word name) const {
  return name < by_name_.size() ? std::span(by_name_[name]) : std::span<const Entry* const>();
}

}  // namespace kilnjit::pruner
