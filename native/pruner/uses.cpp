// Lists the symbols that a piece of C++ could refer to, so that the pruner keeps their declarations. See uses.h.
#include "pruner/uses.h"

#include <algorithm>

#include "pruner/stubs.h"

namespace kilnjit::pruner {
namespace {

constexpr std::string_view kLiteralOperator = "operator\"\"";
constexpr std::string_view kBuiltIn = "__builtin_";

// A definition of `c10::Foo::bar` can use the names in the namespaces around Foo. Add those namespaces to `visible`.
void add_scopes_of_qualifiers(const Unit& unit, SymbolTable& table, const Name& name, Scopes& visible) {
  const Scopes lexical = visible;
  for (size_t count = 0; count + 1 < name.parts.size(); ++count) {
    const Word qualifier = unit.word(name.parts[count].identifier);
    for (const Scope scope : table.with_nominated(table.resolve_namespace(lexical, name, count))) {
      if (table.info_of(symbol(scope, qualifier))) add_unique(visible, table.visible_from(scope));
    }
    for (const Scope scope : table.resolve_namespace(lexical, name, count + 1)) {
      add_unique(visible, table.visible_from(scope));
    }
  }
}

class Scanner {
 public:
  Scanner(Unit& unit, const SymbolTable& table, const Context& context, const std::function<void(Symbol)>& use)
      : unit_(unit), table_(table), context_(context), use_(use) {}

  void scan(Range code) {
    note_parameters(context_.template_parameters, code.end);
    note_parameters(context_.parameters, code.end);
    if (context_.is_unlikely_overload) note_stub_parameters();
    std::vector<Position> group_ends;
    for (Position at = code.begin; at < code.end; ++at) {
      if (!group_ends.empty() && at == group_ends.back()) group_ends.pop_back();
      if (unit_.opens_group(at)) group_ends.push_back(unit_.tokens[at].partner);
      if (unit_.kind(at) == Kind::kUserLiteral) use_in(context_.visible, unit_.word_for(kLiteralOperator));
      if (unit_.kind(at) == Kind::kKeyword) scan_keyword(at);
      if (!unit_.is_identifier(at) || at == context_.own_name) continue;
      if (unit_.is(at + 1, "<")) angles_by_end_[skip_angles(unit_, at + 1)] = at + 1;
      if (context_.is_enum && group_ends.size() == 1 && unit_.is_any(at - 1, {"{", ","}) &&
          unit_.is_any(at + 1, {"=", ",", "}"}))
        continue;
      if (context_.hides_names && !group_ends.empty() && declares_variable(at)) {
        locals_.push_back({unit_.word(at), {at, group_ends.back()}});
      } else {
        scan_identifier(at);
      }
    }
  }

 private:
  // Within its range, a local variable hides any library declaration with the same name.
  struct Local {
    Word name;
    Range range;
  };

  bool follows_type(Position at) const {
    return unit_.is_identifier(at - 1) || unit_.kind(at - 1) == Kind::kTypeKeyword;
  }

  // Recognise `Type name` by its two adjacent words. Ignore `a * b` and `a & b`, which could be expressions.
  bool declares_variable(Position at) const {
    return follows_type(at) && unit_.is_any(at + 1, {"=", ";", ",", ")", "["});
  }

  void note_parameters(Range list, Position end) {
    for (const Range parameter : split_list(unit_, list)) {
      Position last = parameter.begin;
      while (unit_.after(last) < parameter.end && !unit_.is(unit_.after(last), "=")) last = unit_.after(last);
      const bool is_type_parameter =
          list.begin == context_.template_parameters.begin && unit_.is_any(last - 1, {"class", "typename"});
      const bool is_named =
          is_type_parameter || follows_type(last) || unit_.is_any(last - 1, {"&", "&&", "*", ">", "..."});
      if (unit_.is_identifier(last) && is_named) locals_.push_back({unit_.word(last), {last, end}});
    }
  }

  void note_stub_parameters() {
    for (const Range parameter : split_list(unit_, context_.parameters)) {
      const Range type = without_default(unit_, parameter);
      if (only_names_types(unit_, type)) stub_parameters_.push_back(type);
    }
  }

  void scan_keyword(Position at) {
    if (unit_.is(at, "using")) {
      // After `using std::sqrt;`, no member or variable hides that name.
      const auto name = read_name(unit_, at + 1);
      if (name && name->parts.size() + name->is_global > 1) unhidden_.push_back(word_of(unit_, *name));
    } else if (unit_.is(at, "operator")) {
      const bool is_literal = unit_.spelling(at + 1).starts_with("\"\"");
      const Word name = is_literal ? unit_.word_for(kLiteralOperator) : unit_.word(at);
      use_in(context_.visible, name);
      if (unit_.is(at - 1, "::")) use_in(table_.with_nominated(last_namespaces_), name);
      if (converts_to_anything(at)) use_(symbol(kConvertsToAnything, 0));
    }
  }

  bool converts_to_anything(Position keyword) const {
    Position type = keyword + 1;
    while (unit_.kind(type) == Kind::kSpecifier) ++type;
    // Ignore `operator T*()`. The pruner already assumes that any argument can match a pointer parameter, as null does.
    if (!unit_.is_identifier(type) || unit_.is_any(type + 1, {"::", "*"}) || unit_.is_any(keyword - 1, {".", "->"}))
      return false;
    return context_.is_unparsed || unit_.contains(context_.template_parameters, unit_.spelling(type));
  }

  bool may_be_hidden(Word name) const {
    return context_.hides_names && std::ranges::find(unhidden_, name) == unhidden_.end();
  }

  bool is_local(Position at) const {
    if (unit_.is(at + 1, "::") || unit_.is_any(at - 1, {"struct", "class", "union", "enum"})) return false;
    return std::ranges::any_of(
        locals_, [&](const Local& local) { return local.name == unit_.word(at) && local.range.contains(at); });
  }

  void scan_identifier(Position at) {
    const Word name = unit_.word(at);
    const Position before = unit_.is(at - 1, "template") ? at - 2 : at - 1;
    Scopes searched;
    use_(symbol(kMentioned, name));
    const bool has_braces = has_braced_argument(at);
    if (has_braces) use_(symbol(kCalledWithBraces, name));
    if (has_braces || unit_.is(at + 1, "<")) use_(symbol(kCalledLoosely, name));
    const bool may_be_address = !unit_.is(at + 1, "::") && !unit_.is_any(before, {".", "->"}) && !is_called(at);
    if (may_be_address && !unit_.is_library(at)) use_(symbol(kNamedAsValue, name));
    if (unit_.spelling(at).starts_with(kBuiltIn)) use_library_function(unit_.spelling(at).substr(kBuiltIn.size()));
    if (unit_.is(before, "::")) {
      const Position qualifier = before - 1;
      searched = table_.with_nominated(unit_.is_identifier(qualifier) ? last_namespaces_ : Scopes{kGlobal});
      const bool is_in_namespace =
          unit_.is_identifier(qualifier) ? is_last_only_namespace_ : !unit_.is_any(qualifier, {">", ")"});
      if (!is_in_namespace) use_as_qualified_member(at);
    } else if (unit_.is_any(before, {".", "->"})) {
      use_as_unqualified_member(at);
      if (unit_.is(at + 1, "::") || may_be_return_type(before, at)) searched = context_.visible;
    } else if (may_be_hidden(name) && is_local(at)) {
      return;
    } else if (context_.stub_name == name) {
      return;
    } else if (unit_.is(at + 1, "::")) {
      use_as_member_type(name);
      searched = context_.visible;
    } else {
      if (context_.is_in_unknown_class) use_as_unqualified_member(at);
      if (use_as_own_member(at) && may_be_hidden(name) && !could_pass_over_member(at)) return;
      searched = context_.visible;
      if (!arguments_of_call(at).empty()) use_by_arguments(at);
    }
    if (unit_.is(at + 1, "::")) {
      last_namespaces_ = table_.namespaces_named(searched, name);
      is_last_only_namespace_ = !last_namespaces_.empty() && !could_be_class(searched, name);
      if (!is_last_only_namespace_) use_in(searched, name);
      return;
    }
    const auto has_position = [&](Range range) { return range.contains(at); };
    const Depth depth = std::ranges::any_of(stub_parameters_, has_position) ? Depth::kStub : context_.depth;
    for (const Scope scope : searched) {
      const Symbol used = symbol(scope, name);
      if (depth == Depth::kDefinition || !can_be_only_declared(used)) {
        use_(used);
      } else {
        use_(at_depth(used, Depth::kDeclaration));
        use_(at_depth(used, depth));
      }
    }
  }

  // Count `__builtin_expf` as a use of `expf`, whose declaration can select a different symbol or a vectorised version.
  void use_library_function(std::string_view function) {
    use_(symbol(kMentioned, unit_.word_for(function)));
    use_(symbol(kGlobal, unit_.word_for(function)));
  }

  bool could_be_class(const Scopes& searched, Word name) const {
    for (const EnclosingClass* enclosing = context_.enclosing; enclosing; enclosing = enclosing->outer) {
      if (enclosing->types.contains(name)) return true;
    }
    return table_.could_be_type(searched, name);
  }

  Range arguments_of_call(Position at) const {
    const Position next = unit_.is(at + 1, "<") ? skip_angles(unit_, at + 1) : at + 1;
    if (next == kFailed) return {at + 1, at + 2};  // Unparsable template arguments, so assume that a call follows.
    return unit_.is(next, "(") ? Range{next + 1, unit_.after(next) - 1} : Range{};
  }

  bool is_called(Position at) const {
    const Position next = unit_.is(at + 1, "<") ? skip_angles(unit_, at + 1) : at + 1;
    return next != kFailed && unit_.is(next, "(");
  }

  bool has_braced_argument(Position name) const {
    const Range arguments = arguments_of_call(name);
    for (Position at = arguments.begin; at < arguments.end; at = unit_.after(at)) {
      if (unit_.is(at, "{") && unit_.is_any(at - 1, {"(", ","})) return true;
    }
    return false;
  }

  // Record a call that can use argument-dependent look-up. In a template, the look-up happens at instantiation, so it
  // can find later declarations too. In other code, it finds only the declarations before the call.
  void use_by_arguments(Position at) {
    const Word name = unit_.word(at);
    if (!unit_.is_library(at)) return use_(symbol(kCalledByUser, name));
    if (context_.is_in_template) {
      use_(symbol(kCalled, name));
      return use_(symbol(callers_in(table_.outermost(context_.visible.front())), name));
    }
    for (const Position function : table_.functions_named(name)) {
      if (function < at) use_(symbol(kCalledLater, function));
    }
  }

  // The only way to use a method is to call it: as `x.f()`, as `x.f<T>()` or as `(x.f)()`.
  bool may_be_method(Position at) const {
    if (unit_.is(at + 1, "<")) return skip_angles(unit_, at + 1) != kFailed || unit_.is(at - 1, "template");
    return unit_.is_any(at + 1, {"(", "::"}) || (unit_.is(at + 1, ")") && unit_.is(at + 2, "("));
  }

  // `X::name` can mean a method only in a call, after `&`, or in a using-declaration.
  void use_as_qualified_member(Position at) {
    const Position start = start_of_qualified_name(at);
    if (start != kFailed && unit_.is(start - 1, "typename")) return use_(symbol(kMemberType, unit_.word(at)));
    const bool is_unclear = start == kFailed || unit_.is_any(start - 1, {"&", "using", ".", "->", "template"});
    if (is_unclear || unit_.is_any(at + 1, {"(", "<"}) || (unit_.is(at + 1, ")") && unit_.is(at + 2, "("))) {
      use_as_member(at);
    } else {
      use_(symbol(kMemberNotCalled, unit_.word(at)));
    }
  }

  Position start_of_qualified_name(Position at) const {
    while (unit_.is(at - 1, "::") || (unit_.is(at - 1, "template") && unit_.is(at - 2, "::"))) {
      if (unit_.is(at - 1, "template")) --at;
      Position qualifier = at - 2;
      if (unit_.is(qualifier, ">")) {
        const auto opening = angles_by_end_.find(qualifier + 1);
        if (opening == angles_by_end_.end()) return kFailed;
        qualifier = opening->second - 1;
      }
      if (!unit_.is_identifier(qualifier)) return unit_.is(qualifier, ")") ? kFailed : at - 1;
      at = qualifier;
    }
    return at;
  }

  // Without a qualifier, a name can mean a method only in a call.
  void use_as_unqualified_member(Position at) {
    if (may_be_method(at)) return use_as_member(at);
    use_(symbol(kMemberNotCalled, unit_.word(at)));
  }

  void use_as_member(Position at) {
    const bool has_no_arguments = unit_.is(at + 1, "(") && unit_.is(at + 2, ")");
    use_(symbol(has_no_arguments ? kMemberCalledBare : kMember, unit_.word(at)));
  }

  // Record the `name` of `name::x`. Look-up ignores functions and variables here, so only member types can match.
  void use_as_member_type(Word name) {
    if (context_.is_in_unknown_class) use_(symbol(kMemberType, name));
    for (const EnclosingClass* enclosing = context_.enclosing; enclosing; enclosing = enclosing->outer) {
      if (enclosing->types.contains(name)) use_(symbol(class_scope(enclosing->name), name));
      const bool are_members_known = !enclosing->has_bases && !enclosing->members.empty();
      if (!are_members_known) use_(symbol(kMemberType, name));
    }
  }

  // Look up an unqualified name in the enclosing classes. Return true if one of them certainly declares the name.
  bool use_as_own_member(Position at) {
    const Word name = unit_.word(at);
    for (const EnclosingClass* enclosing = context_.enclosing; enclosing; enclosing = enclosing->outer) {
      use_(symbol(class_scope(enclosing->name), name));
      if (enclosing->members.contains(name)) return true;
      if (enclosing->has_bases) use_as_unqualified_member(at);
    }
    return false;
  }

  // Say whether C++'s look-up could skip the member and find an outer name. Outside function bodies, a member is
  // visible only after its declaration.
  bool could_pass_over_member(Position at) const { return !context_.body.contains(at) || context_.is_in_unknown_class; }

  bool can_be_only_declared(Symbol used) const {
    const SymbolInfo* info = table_.info_of(used);
    return info && !info->has_other && !info->has_enum;
  }

  // Distinguish `f() -> Result` from `p->member` and `f()->method(x)`.
  bool may_be_return_type(Position arrow, Position at) const {
    if (!unit_.is(arrow, "->") || unit_.is_identifier(arrow - 1) || unit_.is(arrow - 1, "this")) return false;
    return !unit_.is(at + 1, "(") || unit_.is_any(at + 2, {"*", "&"});
  }

  void use_in(const Scopes& scopes, Word name) {
    for (const Scope scope : scopes) use_(symbol(scope, name));
  }

  Unit& unit_;
  const SymbolTable& table_;
  const Context& context_;
  const std::function<void(Symbol)>& use_;
  std::vector<Local> locals_;
  std::vector<Word> unhidden_;
  std::vector<Range> stub_parameters_;
  std::unordered_map<Position, Position> angles_by_end_;  // Maps the position after a `>` to the matching `<`.
  Scopes last_namespaces_;  // The namespaces that the latest qualifier (`x` in `x::`) could mean.
  bool is_last_only_namespace_ = false;
};

}  // namespace

Word word_of(Unit& unit, const Name& name) {
  const Position identifier = name.last();
  const bool is_literal_operator = name.is_operator && unit.spelling(identifier + 1).starts_with("\"\"");
  return is_literal_operator ? unit.word_for(kLiteralOperator) : unit.word(identifier);
}

Context context_of(const Unit& unit, SymbolTable& table, const Declaration& declaration, Context context) {
  const Range range = declaration.range;
  context.parameters = declaration.parameters;
  context.is_in_template |= declaration.is_template || declaration.form == Form::kOther;
  if (declaration.form != Form::kClass) context.is_in_template |= has_generic_lambda(unit, range);
  context.template_parameters = declaration.template_parameters;
  context.is_enum = declaration.form == Form::kEnum;
  context.body = declaration.form == Form::kFunction ? declaration.body : Range{};
  add_scopes_of_qualifiers(unit, table, declaration.name, context.visible);
  context.is_unparsed = declaration.form == Form::kOther;
  if (context.is_unparsed) context.is_in_unknown_class = true;

  // The members of a class get contexts of their own.
  const Position end = declaration.is_class_definition() ? declaration.body.begin : range.end;
  for (Position at = range.begin; at < end; ++at) {
    if (unit.kind(at) == Kind::kKeyword) {
      const bool is_local_class = unit.is_any(at, {"struct", "class", "union"}) && at >= declaration.head.end;
      if (is_local_class) context.is_in_unknown_class = true;
      if (unit.is(at, "using") && unit.is(at + 1, "namespace")) {
        const auto name = read_name(unit, at + 2);
        const Scopes nominated = name ? table.resolve_namespace(context.visible, *name, name->parts.size()) : Scopes{};
        add_unique(context.visible, table.with_nominated(nominated));
      }
    } else if (declaration.form == Form::kOther && unit.is(at + 1, "::") && !unit.is(at - 1, "::")) {
      // The declaration could not be parsed, so any qualified name in it might be the one being declared.
      if (const auto name = read_name(unit, at)) add_scopes_of_qualifiers(unit, table, *name, context.visible);
    }
  }
  return context;
}

void for_each_use(Unit& unit, const SymbolTable& table, Range code, const Context& context,
                  const std::function<void(Symbol)>& use) {
  Scanner(unit, table, context, use).scan(code);
}

Position unused_own_name(const Unit& unit, const Declaration& declaration) {
  const Name& name = declaration.name;
  if (name.parts.size() != 1 || !name.parts[0].arguments.empty() || declaration.form == Form::kUsing) return 0;
  if (has_specifier(unit, declaration, {"friend"})) return 0;
  if (declaration.is_template && declaration.template_parameters.empty()) return 0;
  return name.parts[0].identifier;
}

void note_member(Unit& unit, const Declaration& member, EnclosingClass& enclosing) {
  // A type's name might not be a member: a typedef's names are only guessed, and `class X;` may mean an outer class.
  const bool surely_declares = member.form == Form::kFunction || member.form == Form::kVariable;
  if (surely_declares && !has_specifier(unit, member, {"friend"})) enclosing.members.insert(word_of(unit, member.name));
  if (!surely_declares) {
    for (const Word name : declared_names(unit, member)) enclosing.types.insert(name);
  }
}

}  // namespace kilnjit::pruner
