// Finds where one declaration ends and what it declares, from its tokens alone.
//
// This is not a C++ parser. It knows the forms that libraries use, and calls any other form kOther. A declaration of
// that form is never dropped, so a gap in this file costs time but cannot change a program.
#pragma once

#include <vector>

#include "pruner/names.h"

namespace kilnjit::pruner {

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

bool is_virtual(const Unit& unit, const Declaration& member);
bool has_specifier(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
bool has_attribute(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
std::vector<Word> declared_names(const Unit& unit, const Declaration& declaration);

}  // namespace kilnjit::pruner
