#include "pruner/bodies.h"

namespace kilnjit::pruner {
namespace {

bool has_deduced_result(const Unit& unit, const Declaration& function) {
  Position arrow = function.parameters.end;
  while (arrow < function.body.begin && !unit.is(arrow, "->")) arrow = unit.after(arrow);
  // A conversion function has its return type in its name.
  const bool has_trailing_type = arrow < function.body.begin;
  const Range result =
      has_trailing_type ? Range{arrow, function.body.begin} : Range{function.head.begin, function.name.end};
  return unit.contains(result, "auto");
}

}  // namespace

bool can_lose_body(const Unit& unit, const Declaration& function) {
  if (function.form != Form::kFunction || function.body.empty()) return false;
  // Without its body, a friend of a class template would declare a different function.
  return !has_specifier(unit, function, {"constexpr", "consteval", "friend"}) && !has_deduced_result(unit, function);
}

bool can_be_compiled_apart(const Unit& unit, const Declaration& function, bool is_member) {
  if (!can_lose_body(unit, function) || is_template(unit, function)) return false;
  if (!is_member && has_specifier(unit, function, {"static"})) return false;
  return !has_attribute(unit, function, {"always_inline", "gnu_inline"});
}

bool is_template(const Unit& unit, const Declaration& declaration) {
  return declaration.is_template || unit.contains(declaration.parameters, "auto");
}

bool has_generic_lambda(const Unit& unit, Range code) {
  for (Position at = code.begin; at < code.end; ++at) {
    if (unit.is(at, "]") && unit.is(at + 1, "<")) return true;
    if (unit.is(at, "(") && !unit.is(at - 1, "for") && unit.contains({at, unit.after(at)}, "auto")) return true;
  }
  return false;
}

bool has_cuda_attribute(const Unit& unit, Range range) {
  for (Position at = range.begin; at < range.end; ++at) {
    if (unit.kind(at) != Kind::kAttribute) continue;
    for (Position inner = at + 1; inner < unit.after(at + 1); ++inner) {
      if (unit.is_any(inner, {"global", "device", "constant", "managed"})) return true;
    }
  }
  return false;
}

bool runs_on_device(const Unit& unit, const Declaration& function) {
  return has_attribute(unit, function, {"global", "device"});
}

bool runs_only_on_device(const Unit& unit, const Declaration& function) {
  return runs_on_device(unit, function) && !has_attribute(unit, function, {"host"});
}

Position first_specifier(const Unit& unit, const Declaration& function) {
  Position at = function.range.begin;
  if (unit.is(at, "__extension__")) ++at;
  if (unit.kind(at + 1) == Kind::kLiteral) at += 2;  // It starts with extern "C".
  return skip_attributes(unit, at);
}

}  // namespace kilnjit::pruner
