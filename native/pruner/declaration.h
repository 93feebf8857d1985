// Finds where one declaration ends and what it declares, from its tokens alone.
//
// This is not a C++ parser. It knows the forms that libraries use, and calls any other form kOther. A declaration of
// that form is never dropped, so a gap in this file costs time but cannot change a program.
#pragma once

#include <optional>
#include <vector>

#include "pruner/tokens.h"

namespace kilnjit::pruner {

// A Name is something like `::std::vector<int>::size`.
struct Name {
  struct Part {
    Position identifier;  // For an operator, this is the position of the keyword `operator`.
    Range arguments;      // These are the template arguments, without their angle brackets.
  };
  std::vector<Part> parts;
  Position end = 0;
  bool is_global = false;
  bool is_operator = false;
  bool is_destructor = false;
};

enum class Form {
  kOther,
  kFunction,
  kClass,
  kEnum,
  kAlias,  // This is a typedef, `using X = ...` or a concept.
  kUsing,  // This is a using-declaration, such as `using std::swap;`.
  kVariable,
  kAssertion,
  kNamespaceReference,  // This is `using namespace x;` or `namespace x = y;`.
};

struct Declaration {
  Range range;
  Form form = Form::kOther;
  Name name;
  std::vector<Position> other_names;  // These are enumerators, and the names that a typedef declares.
  Range head;                         // This is what stands between the template parameters and the name.
  Range template_parameters;
  Range parameters;  // These are a function's parameters, without their parentheses.
  Range body;        // This includes the braces, and a constructor's member initializers.
  bool has_type = false;
  bool has_bases = false;
  bool is_template = false;
  bool is_instantiation = false;  // It is of the form `template class vector<int>;`.
};

// Read the declaration that starts at `begin`. It cannot go on beyond `limit`.
Declaration read_declaration(const Unit& unit, Position begin, Position limit);

struct ClassMember {
  Range label;  // These are the access labels, such as `public:`, that stand just before it.
  Declaration declaration;
};

std::vector<ClassMember> read_members(const Unit& unit, const Declaration& definition);

std::optional<Name> read_name(const Unit& unit, Position begin);

// The functions that skip something return this if the tokens are not as they expect.
constexpr Position kFailed = 0;

// Return the position after a list of template arguments or parameters. A `<` that means "less than" makes this fail,
// because then the list is not closed before the declaration ends.
Position skip_angles(const Unit& unit, Position opening);

// Return the position after any attributes that start here.
Position skip_attributes(const Unit& unit, Position at);

bool is_virtual(const Unit& unit, const Declaration& member);
bool has_specifier(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
bool has_attribute(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
std::vector<Word> declared_names(const Unit& unit, const Declaration& declaration);

Range without_default(const Unit& unit, Range parameter);

// Split a list of parameters or template arguments at its commas. The result is empty if the commas are unclear.
std::vector<Range> split_list(const Unit& unit, Range list);

}  // namespace kilnjit::pruner
