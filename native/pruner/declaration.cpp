#include "pruner/declaration.h"

#include <algorithm>

namespace kilnjit::pruner {
namespace {

Position skip_requires_clause(const Unit& unit, Position at) {
  do {
    ++at;
    if (unit.is(at, "requires")) {
      ++at;
      if (unit.is(at, "(")) at = unit.after(at);
      at = unit.after(at);
    } else if (unit.is_any(at, {"(", "true", "false"})) {
      at = unit.after(at);
    } else if (const auto name = read_name(unit, at)) {
      const bool is_built_in = unit.spelling(at).starts_with("__") && name->end == at + 1 && unit.is(at + 1, "(");
      at = is_built_in ? unit.after(name->end) : name->end;
    } else {
      return kFailed;
    }
  } while (unit.is_any(at, {"&&", "||", "and", "or"}));
  return at;
}

class Reader {
 public:
  Reader(const Unit& unit, Position begin, Position limit) : unit_(unit), at_(begin), limit_(limit) {
    result_.range.begin = begin;
  }

  Declaration read() {
    if (!read_known_form() || at_ > limit_) {
      const Position begin = result_.range.begin;
      result_ = {};
      result_.range.begin = begin;
      at_ = guess_end(begin);
    }
    result_.range.end = at_;
    return std::move(result_);
  }

 private:
  bool is(std::string_view expected) const { return unit_.is(at_, expected); }

  bool move_to(Position position) {
    at_ = position;
    return position != kFailed;
  }

  bool finish_at_semicolon(Form form) {
    while (at_ < limit_ && !is(";")) at_ = unit_.after(at_);
    ++at_;
    result_.form = form;
    return true;
  }

  bool read_known_form() {
    if (!read_template_headers()) return false;
    result_.head.begin = at_;
    if (is("static_assert")) return finish_at_semicolon(Form::kAssertion);
    if (is("namespace") || unit_.is(at_ + 1, "namespace")) return finish_at_semicolon(Form::kNamespaceReference);
    if (is("using")) return read_using();
    if (is("concept")) {
      ++at_;
      return read_declared_name() && finish_at_semicolon(Form::kAlias);
    }
    return read_specifiers_and_declarator();
  }

  bool read_template_headers() {
    if (is("__extension__")) ++at_;
    if (is("extern") && unit_.is(at_ + 1, "template")) ++at_;
    while (is("template")) {
      result_.is_template = true;
      if (!unit_.is(++at_, "<")) {
        result_.is_instantiation = true;
        break;
      }
      if (result_.template_parameters.begin == 0) result_.template_parameters.begin = at_ + 1;
      if (!move_to(skip_angles(unit_, at_))) return false;
      result_.template_parameters.end = at_ - 1;
      if (is("requires") && !move_to(skip_requires_clause(unit_, at_))) return false;
    }
    return true;
  }

  bool read_declared_name() {
    auto name = read_name(unit_, at_);
    if (!name) return false;
    result_.head.end = at_;
    at_ = name->end;
    result_.name = std::move(*name);
    return true;
  }

  bool read_using() {
    ++at_;
    if (!read_declared_name()) return false;
    at_ = skip_attributes(unit_, at_);
    if (is("=")) return finish_at_semicolon(Form::kAlias);
    return is(";") && finish_at_semicolon(Form::kUsing);
  }

  bool read_specifiers_and_declarator() {
    while (at_ < limit_) {
      at_ = skip_attributes(unit_, at_);
      const Kind kind = unit_.kind(at_);
      if (is("typedef")) return read_typedef();
      if (unit_.is_any(at_, {"class", "struct", "union", "enum"})) {
        if (!read_tagged_type()) return false;
        if (result_.form != Form::kOther) return true;
      } else if (unit_.is_any(at_, {"decltype", "__decltype", "__typeof", "__typeof__"})) {
        at_ = unit_.after(at_ + 1);
        result_.has_type = true;
        if (is("::")) return false;
      } else if (is("explicit") && unit_.is(at_ + 1, "(")) {
        at_ = unit_.after(at_ + 1);
      } else if (kind == Kind::kTypeKeyword) {
        ++at_;
        result_.has_type = true;
      } else if (kind == Kind::kSpecifier || kind == Kind::kLiteral || unit_.is_any(at_, {"*", "&", "&&"})) {
        ++at_;  // A literal here is the "C" of extern "C".
      } else if (is("(") && unit_.is(at_ + 1, "&") && unit_.is(at_ + 3, "(") && result_.has_type) {
        return read_function_that_returns_array();
      } else if (!read_declared_name()) {
        return false;
      } else if (unit_.is(skip_attributes(unit_, at_), "(")) {
        return read_function();
      } else if (result_.has_type) {
        return read_variable();
      } else {
        result_.has_type = true;  // The name just read was the type.
      }
    }
    return false;
  }

  // Read the declaration of a class or an enum. A mere use of the type, as in `struct stat* p`, leaves the form kOther.
  bool read_tagged_type() {
    const bool is_enum = is("enum");
    const bool is_scoped = is_enum && unit_.is_any(at_ + 1, {"class", "struct"});
    at_ = skip_attributes(unit_, at_ + (is_scoped ? 2 : 1));
    const bool is_anonymous = is("{") || is(":");
    if (is_anonymous ? !is_enum : !read_declared_name()) return false;
    if (is("final")) ++at_;
    if (!unit_.is_any(at_, {"{", ":", ";"})) {
      result_.has_type = true;
      return true;
    }
    result_.has_bases = is(":");
    while (!is("{") && !is(";")) {
      if (at_ >= limit_ || !move_to(opens_angles(unit_, at_) ? skip_angles(unit_, at_) : unit_.after(at_)))
        return false;
    }
    if (is("{")) {
      result_.body = {at_, unit_.after(at_)};
      if (is_enum && !is_scoped) add_enumerators(result_.body);
      at_ = skip_attributes(unit_, result_.body.end);
    }
    return is(";") && finish_at_semicolon(is_enum ? Form::kEnum : Form::kClass);
  }

  void add_enumerators(Range body) {
    for (Position at = body.begin + 1; at < body.end - 1; at = unit_.after(at)) {
      if (unit_.is_identifier(at) && unit_.is_any(at - 1, {"{", ","})) result_.other_names.push_back(at);
    }
  }

  // A typedef's declarators are hard to parse, so list every identifier that could be a declared name.
  bool read_typedef() {
    const Position begin = result_.range.begin;
    finish_at_semicolon(Form::kAlias);
    const bool is_enum = unit_.contains({begin, at_}, "enum");
    bool has_seen_parentheses = false;
    for (Position at = begin; at < at_; at = unit_.after(at)) {
      if (opens_angles(unit_, at)) {
        at = skip_angles(unit_, at);
        if (at == kFailed) return false;
      }
      const bool ends_declarator = unit_.is_any(skip_attributes(unit_, at + 1), {";", ",", "(", "[", "{", ":"});
      const bool is_tag = unit_.is_any(at - 1, {"struct", "union", "class", "enum"});
      if (unit_.is_identifier(at) && (ends_declarator || is_tag)) result_.other_names.push_back(at);
      if (unit_.is(at, "{") && is_enum) add_enumerators({at, unit_.after(at)});
      if (unit_.is(at, "(") && unit_.kind(at - 1) != Kind::kAttribute && unit_.kind(at - 1) != Kind::kKeyword) {
        // The name may be in the first parentheses, as in `typedef void (*handler)(int)`.
        if (!has_seen_parentheses || unit_.is(at - 1, ",")) add_identifiers({at, unit_.after(at)});
        has_seen_parentheses = true;
      }
    }
    result_.name = {};
    return !result_.other_names.empty();
  }

  void add_identifiers(Range range) {
    for (Position at = range.begin; at < range.end; ++at) {
      if (unit_.is_identifier(at) && !unit_.is(at + 1, "::")) result_.other_names.push_back(at);
    }
  }

  bool read_variable() {
    if (!unit_.is_any(skip_attributes(unit_, at_), {";", "=", "{", "[", ":"})) return false;
    while (at_ < limit_ && !is(";")) {
      if (is(",")) return false;  // Several variables, as in `int a, b;`.
      // In an initializer, `<` may mean "less than". If no `>` matches it, skip just the `<`.
      const Position after_angles = opens_angles(unit_, at_) ? skip_angles(unit_, at_) : kFailed;
      at_ = after_angles == kFailed ? unit_.after(at_) : after_angles;
    }
    return finish_at_semicolon(Form::kVariable);
  }

  bool read_function() {
    at_ = skip_attributes(unit_, at_);
    result_.parameters = {at_ + 1, unit_.after(at_) - 1};
    at_ = unit_.after(at_);
    // Give up on a declarator in parentheses, as in `Result (*callback)(int)`.
    if (unit_.is_any(result_.parameters.begin, {"*", "&", "("})) return false;
    if (unit_.is_any(skip_attributes(unit_, at_), {"(", "["})) return false;

    bool has_trailing_type = false;
    while (!unit_.is_any(at_, {";", "=", "{", ":"})) {
      if (at_ >= limit_ || is(",") || is("try")) return false;
      if (is("->")) has_trailing_type = true;
      if (unit_.is_identifier(at_) && !has_trailing_type && !is("override") && !is("final")) return false;
      Position next = unit_.after(at_);
      if (is("requires")) next = skip_requires_clause(unit_, at_);
      if (opens_angles(unit_, at_)) next = skip_angles(unit_, at_);
      if (!move_to(next)) return false;
    }
    if (is(";") || is("=")) return finish_at_semicolon(Form::kFunction);
    result_.body.begin = at_;
    if (is(":") && !skip_member_initializers()) return false;
    at_ = unit_.after(at_);
    result_.body.end = at_;
    result_.form = Form::kFunction;
    return true;
  }

  // Read the rest of a declaration such as `char (&test(...))[2];`, which libraries use for SFINAE.
  bool read_function_that_returns_array() {
    const Position bound = unit_.after(at_);
    at_ += 2;
    if (!unit_.is(bound, "[") || !unit_.is(unit_.after(bound), ";") || !read_declared_name()) return false;
    result_.parameters = {at_ + 1, unit_.after(at_) - 1};
    return finish_at_semicolon(Form::kFunction);
  }

  bool skip_member_initializers() {
    do {
      const auto member = read_name(unit_, at_ + 1);
      if (!member || !unit_.opens_group(member->end)) return false;
      at_ = unit_.after(member->end);
      if (is("...")) ++at_;
    } while (is(","));
    return is("{");
  }

  // Guess where an unparsed declaration ends. If the guess is too early, the rest is read as a second declaration. That
  // cannot silently change the program: the rest is unparsed too and so is kept, or dropping it causes a syntax error.
  Position guess_end(Position at) const {
    bool may_have_declarators = false;  // Names may follow the closing brace, as in `struct {...} a, b;`.
    bool is_in_angles = false;
    for (; at < limit_; at = unit_.after(at)) {
      if (unit_.is(at, ";")) return at + 1;
      if (unit_.is(at, "template")) is_in_angles = true;
      if (unit_.is_any(at, {"struct", "class", "union", "enum", "typedef"}) && !is_in_angles)
        may_have_declarators = true;
      if (!unit_.is(at, "{") || may_have_declarators) continue;
      const Position next = unit_.after(at);
      const bool goes_on = unit_.kind(next) == Kind::kPunctuation && !unit_.is_any(next, {"[", "~", "::"});
      if (!goes_on && !unit_.is(next, "catch")) return next;
    }
    return limit_;
  }

  const Unit& unit_;
  Position at_;
  const Position limit_;
  Declaration result_;
};

bool has_deduced_result(const Unit& unit, const Declaration& function) {
  Position arrow = function.parameters.end;
  while (arrow < function.body.begin && !unit.is(arrow, "->")) arrow = unit.after(arrow);
  // Search the name too, since a conversion function such as `operator auto` has its return type there.
  const bool has_trailing_type = arrow < function.body.begin;
  const Range result =
      has_trailing_type ? Range{arrow, function.body.begin} : Range{function.head.begin, function.name.end};
  return unit.contains(result, "auto");
}

}  // namespace

Declaration read_declaration(const Unit& unit, Position begin, Position limit) {
  return Reader(unit, begin, limit).read();
}

std::vector<ClassMember> read_members(const Unit& unit, const Declaration& definition) {
  std::vector<ClassMember> members;
  const Position end = definition.body.end - 1;
  for (Position at = definition.body.begin + 1; at < end;) {
    while (unit.is(at, ";")) ++at;
    const Position label = at;
    while (unit.is_any(at, {"public", "protected", "private"})) at += 2;
    if (at == end) break;
    members.push_back({{label, at}, read_declaration(unit, at, end)});
    at = members.back().declaration.range.end;
  }
  return members;
}

bool has_specifier(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of) {
  for (Position at = declaration.head.begin; at < declaration.head.end; at = unit.after(at)) {
    if (unit.is_any(at, any_of)) return true;
  }
  return false;
}

bool has_attribute(const Unit& unit, const Declaration& declaration, std::initializer_list<std::string_view> any_of) {
  for (Position at = declaration.range.begin; at < declaration.range.end; at = unit.after(at)) {
    const Position end = skip_attributes(unit, at);
    for (Position inner = at; inner < end; ++inner) {
      std::string_view word = unit.spelling(inner);
      if (word.size() > 4 && word.starts_with("__") && word.ends_with("__")) word = word.substr(2, word.size() - 4);
      if (std::ranges::find(any_of, word) != any_of.end()) return true;
    }
  }
  return false;
}

bool is_virtual(const Unit& unit, const Declaration& member) {
  if (member.form != Form::kFunction) return false;
  const Range tail = {member.parameters.end, member.signature_end()};
  return has_specifier(unit, member, {"virtual"}) || unit.contains(tail, "override") || unit.contains(tail, "final");
}

std::vector<Word> declared_names(const Unit& unit, const Declaration& declaration) {
  std::vector<Word> names;
  for (const Position other : declaration.other_names) names.push_back(unit.word(other));
  if (!declaration.name.parts.empty()) names.push_back(unit.word(declaration.name.last()));
  return names;
}

bool can_lose_body(const Unit& unit, const Declaration& function) {
  if (function.form != Form::kFunction || function.body.empty()) return false;
  // A friend keeps its body: in a class template, a friend without one would declare a different function.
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
  if (unit.kind(at + 1) == Kind::kLiteral) at += 2;  // Skip extern "C".
  return skip_attributes(unit, at);
}

}  // namespace kilnjit::pruner
