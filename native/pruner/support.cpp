#include "pruner/support.h"

#include <algorithm>

namespace kilnjit::pruner {

Fingerprint fingerprint_of(const Unit& unit, const Outline& outline, const Declaration& function, Scope scope,
                           const EnclosingClass* enclosing) {
  std::string text;
  const auto add = [&](std::string_view word) { text.append(word).push_back(' '); };
  for (; scope != kGlobal; scope = outline.namespaces[scope].parent) add(unit.text_of(outline.namespaces[scope].name));
  for (; enclosing; enclosing = enclosing->outer) add(unit.text_of(enclosing->name));
  for (Position at = function.range.begin; at < function.range.end; ++at) add(unit.spelling(at));
  return std::hash<std::string>()(text);
}

bool may_disagree_with(const Unit& unit, const Support& support) {
  Position last_in_library = unit.all.end - 1;
  while (last_in_library >= unit.all.begin && !unit.is_library(last_in_library)) --last_in_library;
  const auto is_seen = [&](const UsersMacro& macro) {
    return macro.next_token <= last_in_library && support.macros.contains(std::string(macro.name));
  };
  return unit.library_includes_users_file || std::ranges::any_of(unit.users_macros, is_seen);
}

}  // namespace kilnjit::pruner
