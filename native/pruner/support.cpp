#include "pruner/support.h"

#include <algorithm>

namespace kilnjit::pruner {
namespace {

// TORCH_CHECK has this branch hint in C++ but not in CUDA. The hash skips the hint, so that it is the same in both.
constexpr std::string_view kStartOfHint[] = {"(", "__builtin_expect", "(", "static_cast", "<", "bool", ">", "("};

bool starts_hint(const Unit& unit, Position at) {
  Position next = at;
  if (!std::ranges::all_of(kStartOfHint, [&](std::string_view word) { return unit.is(next++, word); })) return false;
  return unit.after(at) == unit.after(next - 1) + 4;
}

}  // namespace

Fingerprint fingerprint_of(const Unit& unit, const SymbolTable& table, const Declaration& function, Scope scope,
                           const EnclosingClass* enclosing) {
  std::string text;
  const auto add = [&](std::string_view word) { text.append(word).push_back(' '); };
  for (; scope != kGlobal; scope = table.namespaces[scope].parent) add(unit.text_of(table.namespaces[scope].name));
  for (; enclosing; enclosing = enclosing->outer) add(unit.text_of(enclosing->name));
  std::vector<Range> hints;  // For each hint that we are inside, its closing tokens: `), 0))`.
  for (Position at = function.range.begin; at < function.range.end;) {
    if (starts_hint(unit, at)) {
      at += std::size(kStartOfHint);
      hints.push_back({unit.tokens[at - 1].partner, unit.after(at - std::size(kStartOfHint))});
    } else if (!hints.empty() && at == hints.back().begin) {
      at = hints.back().end;
      hints.pop_back();
    } else {
      add(unit.spelling(at++));
    }
  }
  return std::hash<std::string>()(text);
}

bool may_disagree_with(const Unit& unit, const Support& support) {
  Position last_in_library = unit.all.end - 1;
  while (last_in_library >= unit.all.begin && !unit.is_library(last_in_library)) --last_in_library;
  // A header from outside the libraries, such as Debian's pyconfig.h, is harmless if `support` was built with it too.
  const auto is_new_file = [&](uint32_t marker) {
    return !support.headers.contains(std::string(unit.markers[marker].quoted_file));
  };
  const auto changes_library = [&](const UsersMacro& macro) {
    const bool is_seen = macro.next_token <= last_in_library && support.macros.contains(std::string(macro.name));
    return is_seen && is_new_file(macro.marker);
  };
  return std::ranges::any_of(unit.included_by_libraries, is_new_file) ||
         std::ranges::any_of(unit.users_macros, changes_library);
}

}  // namespace kilnjit::pruner
