#include "pruner/kernel_bodies.h"

#include "pruner/declaration.h"

namespace kilnjit::pruner {

std::vector<Range> kernel_bodies(const Unit& unit) {
  std::vector<Range> bodies;
  for (Position at = unit.all.begin; at < unit.all.end; ++at) {
    if (unit.kind(at) != Kind::kAttribute || !unit.is(at + 3, "global")) continue;
    // The attribute may follow the return type, so go back over the words that can stand before it.
    Position begin = at;
    while (unit.kind(begin - 1) == Kind::kTypeKeyword || unit.kind(begin - 1) == Kind::kSpecifier) --begin;
    const Declaration kernel = read_declaration(unit, begin, unit.all.end);
    if (kernel.form != Form::kFunction || kernel.body.empty()) continue;
    bodies.push_back(kernel.body);
    at = kernel.body.end - 1;
  }
  return bodies;
}

bool has_device_variable_template(const Unit& unit) {
  for (Position at = unit.all.begin; at < unit.all.end; ++at) {
    if (unit.is_library(at) || !unit.is(at, "template") || !unit.is(at + 1, "<")) continue;
    const Declaration variable = read_declaration(unit, at, unit.all.end);
    if (variable.form != Form::kVariable || has_specifier(unit, variable, {"constexpr"})) continue;
    if (has_attribute(unit, variable, {"device", "constant", "managed"})) return true;
  }
  return false;
}

}  // namespace kilnjit::pruner
