// Parses one declaration from its tokens alone: where it ends, what it declares, and which properties it has.
//
// This is not a full C++ parser. It recognises the forms that libraries use, and classifies anything else as kOther. A
// kOther declaration is never dropped, so a gap in the parser costs compile time but cannot change a program.
#pragma once

#include <vector>

#include "pruner/names.h"

namespace kilnjit::pruner {

enum class Form {
  kOther,
  kFunction,
  kClass,
  kEnum,
  kAlias,  // A typedef, `using X = ...` or a concept.
  kUsing,  // A using-declaration, such as `using std::swap;`.
  kVariable,
  kAssertion,
  kNamespaceReference,  // `using namespace x;` or `namespace x = y;`.
};

struct Declaration {
  Range range;
  Form form = Form::kOther;
  Name name;
  std::vector<Position> other_names;  // Enumerators, and the names that a typedef declares.
  Range head;                         // The tokens between the template parameters and the name.
  Range template_parameters;
  Range parameters;       // A function's parameters, without their parentheses.
  Range body;             // Includes the braces, and a constructor's member initializers.
  bool has_type = false;  // False for a constructor, a destructor, a conversion function or a deduction guide.
  bool has_bases = false;
  bool is_template = false;
  bool is_instantiation = false;  // As in `template class vector<int>;`.

  bool is_class_definition() const { return form == Form::kClass && !body.empty(); }
  Position signature_end() const { return body.empty() ? range.end : body.begin; }
};

Declaration read_declaration(const Unit& unit, Position begin, Position limit);

struct ClassMember {
  Range label;  // The access labels, such as `public:`, just before the member.
  Declaration declaration;
};

std::vector<ClassMember> read_members(const Unit& unit, const Declaration& definition);

bool is_virtual(const Unit& unit, const Declaration& member);
bool has_specifier(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
bool has_attribute(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of);
std::vector<Word> declared_names(const Unit& unit, const Declaration& declaration);

// Say whether removing the body can at worst cause an undefined symbol at link time. Return false if the compiler may
// need the body to evaluate a constant or to deduce the return type.
bool can_lose_body(const Unit& unit, const Declaration& function);

// Say whether another object file can define the function. Callers rule out class templates and anonymous namespaces.
bool can_be_compiled_apart(const Unit& unit, const Declaration& function, bool is_member);

// A function with an `auto` parameter is a template too.
bool is_template(const Unit& unit, const Declaration& declaration);

// Say whether the code may contain a generic lambda or a function with an `auto` parameter.
bool has_generic_lambda(const Unit& unit, Range code);

// Say whether a CUDA attribute, such as `__attribute__((device))`, appears anywhere in the range.
bool has_cuda_attribute(const Unit& unit, Range range);

bool runs_on_device(const Unit& unit, const Declaration& function);
bool runs_only_on_device(const Unit& unit, const Declaration& function);

// Return where to insert `inline` or an attribute in a function that is not a template.
Position first_specifier(const Unit& unit, const Declaration& function);

}  // namespace kilnjit::pruner
