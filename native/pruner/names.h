// Parses the parts of a declaration: qualified names, template arguments and lists.
#pragma once

#include <optional>
#include <vector>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

// A name such as `::std::vector<int>::size`.
struct Name {
  struct Part {
    Position identifier;  // For an operator, the position of the keyword `operator`.
    Range arguments;      // The template arguments, without their angle brackets.
  };
  std::vector<Part> parts;
  Position end = 0;
  bool is_global = false;
  bool is_operator = false;
  bool is_destructor = false;

  Position last() const { return parts.back().identifier; }
  Position qualifier() const { return parts[parts.size() - 2].identifier; }  // `vector` in `std::vector<int>::size`.
};

std::optional<Name> read_name(const Unit& unit, Position begin);

// Returned by the skip_* functions if they meet unexpected tokens.
constexpr Position kFailed = 0;

// Return the position after a list of template arguments or parameters. Return kFailed if the list is not closed before
// the declaration ends, which happens when a `<` really means "less than".
Position skip_angles(const Unit& unit, Position opening);

Position skip_attributes(const Unit& unit, Position at);

bool opens_angles(const Unit& unit, Position at);

Range without_default(const Unit& unit, Range parameter);

// Split a list of parameters or template arguments at its commas. Return nothing if its `<` and `>` do not pair up.
std::vector<Range> split_list(const Unit& unit, Range list);

}  // namespace kilnjit::pruner
