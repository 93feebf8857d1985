#include "pruner/names.h"

namespace kilnjit::pruner {
namespace {

bool is_end_of_scope(const Unit& unit, Position at) { return at >= unit.all.end || unit.is_any(at, {")", "]", "}"}); }

// Find the end of a `<...>` list. With `compares_numbers`, read `N < 2` in `enable_if_t<N < 2, int>` as a comparison.
Position end_of_angles(const Unit& unit, Position opening, bool compares_numbers) {
  int depth = 1;
  for (Position at = opening + 1; !is_end_of_scope(unit, at) && !unit.is(at, ";"); at = unit.after(at)) {
    const bool is_comparison = compares_numbers && unit.kind(at + 1) == Kind::kLiteral && unit.is(at + 2, ",");
    if (opens_angles(unit, at) && !is_comparison) ++depth;
    if (unit.is(at, ">") && --depth == 0) return at + 1;
    const bool is_braced_value = unit.is_identifier(at - 1) || unit.is(at - 1, ">");
    if (unit.is(at, "{") && !(is_braced_value && unit.kind(unit.after(at)) == Kind::kPunctuation)) return kFailed;
  }
  return kFailed;
}

// Skip the keyword `operator` and the symbol or type after it, up to the parameters or a semicolon.
Position skip_operator_name(const Unit& unit, Position at) {
  ++at;
  if (unit.is_any(at, {"(", ","})) at = unit.after(at);
  while (at != kFailed && !unit.is(at, "(") && !unit.is(at, ";")) {
    if (is_end_of_scope(unit, at) || unit.is_any(at, {"decltype", ","})) return kFailed;
    at = opens_angles(unit, at) ? skip_angles(unit, at) : unit.after(at);
  }
  return at;
}

}  // namespace

bool opens_angles(const Unit& unit, Position at) {
  if (!unit.is(at, "<")) return false;
  return unit.is_identifier(at - 1) || unit.is(at - 1, "template") || unit.spelling(at - 1).ends_with("_cast");
}

std::optional<Name> read_name(const Unit& unit, Position at) {
  Name name;
  name.is_global = unit.is(at, "::");
  if (name.is_global) ++at;
  while (true) {
    if (unit.is(at, "template") && !name.parts.empty()) ++at;
    if (unit.is(at, "operator")) {
      name.parts.push_back({at, {}});
      name.is_operator = true;
      name.end = skip_operator_name(unit, at);
      return name.end == kFailed ? std::nullopt : std::optional(name);
    }
    name.is_destructor = unit.is(at, "~");
    if (name.is_destructor) ++at;
    if (!unit.is_identifier(at)) return std::nullopt;
    name.parts.push_back({at, {}});
    ++at;
    if (unit.is(at, "<")) {
      const Position end = skip_angles(unit, at);
      if (end == kFailed) return std::nullopt;
      name.parts.back().arguments = {at + 1, end - 1};
      at = end;
    }
    name.end = at;
    if (!unit.is(at, "::")) return name;
    ++at;
  }
}

Position skip_angles(const Unit& unit, Position opening) {
  const Position end = end_of_angles(unit, opening, false);
  return end == kFailed ? end_of_angles(unit, opening, true) : end;
}

Position skip_attributes(const Unit& unit, Position at) {
  while (true) {
    if (unit.kind(at) == Kind::kAttribute && unit.is(at + 1, "(")) {
      at = unit.after(at + 1);
    } else if (unit.is(at, "[") && unit.is(at + 1, "[")) {
      at = unit.after(at);
    } else {
      return at;
    }
  }
}

Range without_default(const Unit& unit, Range parameter) {
  Position end = parameter.begin;
  while (end < parameter.end && !unit.is(end, "=")) end = unit.after(end);
  return {parameter.begin, end};
}

std::vector<Range> split_list(const Unit& unit, Range list) {
  std::vector<Range> items;
  Position begin = list.begin;
  for (Position at = list.begin; at < list.end;) {
    if (unit.is(at, ",")) {
      items.push_back({begin, at});
      begin = at + 1;
    }
    at = opens_angles(unit, at) ? skip_angles(unit, at) : unit.after(at);
    if (at == kFailed || at > list.end) return {};
  }
  if (begin < list.end) items.push_back({begin, list.end});
  return items;
}

}  // namespace kilnjit::pruner
