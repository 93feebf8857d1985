#include "pruner/selection.h"

#include <algorithm>

#include "pruner/completion.h"
#include "pruner/host_functions.h"
#include "pruner/uses.h"
#include "pruner/worklist.h"

namespace kilnjit::pruner {
namespace {

// The compiler looks these up by itself, in std or as members: for range-for, structured bindings, braced lists,
// typeid, aligned new, <=> and __builtin_source_location.
constexpr std::string_view kImplicitInStd[] = {
    "initializer_list", "type_info",        "align_val_t",     "tuple_size", "tuple_element",      "strong_ordering",
    "weak_ordering",    "partial_ordering", "source_location", "nothrow_t",  "destroying_delete_t"};
constexpr std::string_view kImplicitMembers[] = {"begin", "end",     "get",        "type",      "value", "less",
                                                 "equal", "greater", "equivalent", "unordered", "__impl"};
constexpr std::string_view kImplicitCalls[] = {"begin", "end", "get", "operator"};

class Selector {
 public:
  Selector(Unit& unit, const Request& request)
      : unit_(unit), request_(request), outline_(unit), operator_word_(unit.word_for("operator")) {
    result_.fates.resize(unit.tokens.size(), Fate::kDropped);
    if (request.is_for_device) host_only_ = host_only_functions(unit, outline_);
    if (request.wants_only_kernels) host_only_ = needed_only_by_name(unit, outline_, request.wants_only_named);
    for (const std::string& name : request.support_names) support_names_[unit.word_for(name)] = name;
    for (const std::string& name : request.kept_names) kept_words_.insert(unit.word_for(name));
  }

  Selection run() {
    need_implicit_names();
    for (const Entry& entry : outline_.entries) consider(entry);
    while (const auto ready = worklist_.take_ready()) {
      const Candidate& candidate = candidates_[*ready];
      if (candidate.is_dormant) {
        offer_entry(*candidate.entry);
      } else {
        keep(candidate);
      }
    }
    complete(unit_, outline_, worklist_, result_.fates);
    return std::move(result_);
  }

 private:
  // A Candidate is a declaration in a namespace, or a member of a kept class.
  struct Candidate {
    const Declaration* declaration;
    const Entry* entry;            // This is the declaration itself, or the outermost class around it.
    const Context* class_context;  // Only a member has this.
    bool is_in_template;
    bool is_declared_only = false;  // Only as much is kept as a signature that nothing calls would need.
    bool is_dormant = false;        // Its rules are worked out once it is ready. It is not kept yet.
  };

  void need_implicit_names() {
    const Scopes in_std = outline_.with_nominated(outline_.namespaces_named({kGlobal}, unit_.word_for("std")));
    for (const auto name : kImplicitInStd) {
      need(symbol(kMentioned, unit_.word_for(name)));
      for (const Scope scope : in_std) need(symbol(scope, unit_.word_for(name)));
    }
    for (const auto name : kImplicitMembers) need(symbol(kMember, unit_.word_for(name)));
    for (const auto name : kImplicitCalls) {
      need(symbol(kCalled, unit_.word_for(name)));
      need(symbol(kMentioned, unit_.word_for(name)));
    }
    for (const std::string& name : request_.global_names) {
      need(symbol(kMentioned, unit_.word_for(name)));
      for (const Scope scope : outline_.visible_from(kGlobal)) need(symbol(scope, unit_.word_for(name)));
    }
    for (const Word word : kept_words_) {
      need(symbol(kMember, word));
      need(symbol(kMentioned, word));
      if (word == operator_word_) continue;  // An operator loses its gates, but must still be visible.
      for (Scope scope = 0; scope < outline_.namespaces.size(); ++scope) need(symbol(scope, word));
    }
  }

  // Return the name of the support unit that a declaration belongs to, or null if it belongs to none.
  const std::string* support_of(const Entry& entry) const {
    const Position last = entry.declaration.range.end - 1;
    const bool is_early_enough = unit_.tokens[last].offset < request_.support_bytes;
    if (!is_early_enough || !unit_.is_library(last) || outline_.namespaces[entry.scope].is_anonymous) return nullptr;
    auto found = support_names_.find(outline_.namespaces[outline_.outermost(entry.scope)].name);
    const auto& parts = entry.declaration.name.parts;
    if (found == support_names_.end() && parts.size() == 1)
      found = support_names_.find(unit_.word(parts[0].identifier));
    return found == support_names_.end() ? nullptr : &found->second;
  }

  // Say whether this is a function whose body a caller does not need to see.
  bool can_be_compiled_apart(const Candidate& candidate) const {
    const Declaration& function = *candidate.declaration;
    if (function.form != Form::kFunction || function.body.empty() || function.name.is_operator) return false;
    if (function.is_template || candidate.is_in_template) return false;
    if (has_specifier(unit_, function, {"constexpr", "consteval", "auto", "decltype", "friend"})) return false;
    if (!candidate.class_context && has_specifier(unit_, function, {"static"})) return false;
    if (unit_.contains(function.parameters, "auto") || has_attribute(unit_, function, {"always_inline"})) return false;
    return support_of(*candidate.entry);
  }

  void consider(const Entry& entry) {
    const Declaration& declaration = entry.declaration;
    if (request_.makes_support && !unit_.is_library(declaration.range.begin)) return;
    if (declaration.form == Form::kNamespaceReference) {
      keep_tokens(declaration.range);
      return;
    }
    const Candidate candidate = {&declaration, &entry, nullptr, false};
    bool is_wanted = is_root(unit_, outline_, entry) && !host_only_.contains(&entry);
    if (request_.makes_support) {
      // A support unit must not run the libraries' initializers a second time, so it has no variable as a root.
      const bool is_plain_class = declaration.form == Form::kClass && !declaration.is_template;
      const bool has_code = can_be_compiled_apart(candidate) || (is_plain_class && support_of(entry));
      is_wanted = has_code || declaration.form == Form::kOther;
    }
    if (is_wanted) return offer(candidate, {{}});

    // Most declarations have names that no kept code mentions. Working out their rules would take most of the time.
    const bool is_member = declaration.name.parts.size() > 1 && declaration.form != Form::kUsing;
    const bool is_kept_by_name = !is_member || (declaration.form == Form::kFunction && declaration.has_type);
    if (declaration.name.is_operator || !is_kept_by_name) return offer_entry(entry);
    Condition mentioned;
    for (const Word name : declared_names(unit_, declaration)) mentioned.push_back(symbol(kMentioned, name));
    offer({&declaration, &entry, nullptr, false, false, true}, {{mentioned}});
  }

  void offer_entry(const Entry& entry) {
    const Declaration& declaration = entry.declaration;
    offer({&declaration, &entry, nullptr, false}, rules_for_entry(unit_, outline_, entry, is_gated(entry)));

    const Name& name = declaration.name;
    const bool is_primary = name.parts.size() == 1 && !unit_.is(name.parts[0].identifier + 1, "<");
    const bool is_type = is_primary && (declaration.form == Form::kClass || declaration.form == Form::kAlias);
    if (is_type || (declaration.form == Form::kUsing && !name.is_operator)) {
      const Symbol type = symbol(entry.scope, word_of(unit_, name));
      offer({&declaration, &entry, nullptr, false, true}, {{{declaration_only(type)}}});
    }
  }

  bool is_gated(const Entry& entry) {
    const Name& name = entry.declaration.name;
    if (!request_.uses_gates || name.parts.empty()) return request_.uses_gates;
    return !kept_words_.contains(unit_.word(name.parts.back().identifier));
  }

  void offer(const Candidate& candidate, const Rules& rules) {
    candidates_.push_back(candidate);
    worklist_.offer(rules);
  }

  void need(Symbol wanted) { worklist_.need(wanted); }

  void keep(const Candidate& candidate) {
    const Declaration& declaration = *candidate.declaration;
    const Entry& entry = *candidate.entry;
    const Range range = declaration.range;
    if (!candidate.class_context && is_using_operator(declaration)) {
      for (const Scope source : sources_of(outline_, entry)) need(symbol(source, word_of(unit_, declaration.name)));
      return;
    }
    Context context = context_for(candidate);
    if (!candidate.class_context) note_kept_entry(entry, context, candidate.is_declared_only);
    if (candidate.class_context && !candidate.is_declared_only) note_kept_member(declaration, context);

    const bool has_members = declaration.form == Form::kClass && !declaration.body.empty();
    if (candidate.is_declared_only) {
      keep_as_declared(declaration, context);
    } else if (has_members) {
      keep_class(candidate, context);
    } else if (!can_be_compiled_apart(candidate)) {
      keep_code(range, context);
    } else if (request_.makes_support) {
      keep_code(range, context);
      const bool has_linkage = unit_.kind(range.begin + 1) == Kind::kLiteral;  // It starts with extern "C".
      result_.fates[skip_attributes(unit_, has_linkage ? range.begin + 2 : range.begin)] = Fate::kKeptAsUsed;
    } else {
      result_.needed_support.insert(*support_of(entry));
      leave_to_support(declaration, context);
    }
  }

  void leave_to_support(const Declaration& function, const Context& context) {
    if (function.name.parts.size() > 1) return;  // The function has been declared in its class.
    keep_code({function.range.begin, function.body.begin}, context);
    result_.fates[function.body.begin] = Fate::kBecomesSemicolon;
  }

  Context context_for(const Candidate& candidate) {
    const Declaration& declaration = *candidate.declaration;
    Context context = candidate.class_context ? *candidate.class_context : Context{};
    if (!candidate.class_context) context.visible = outline_.visible_from(candidate.entry->scope);
    context = context_of(unit_, outline_, declaration, context);
    context.own_name = unit_.is_library(declaration.range.begin) ? unused_own_name(declaration) : 0;
    if (declaration.name.parts.size() > 1 && declaration.form != Form::kUsing)
      enter_class_of_definition(candidate, context);
    return context;
  }

  // A definition outside its class, such as that of `Tensor::add`, stands in the scope of that class.
  void enter_class_of_definition(const Candidate& candidate, Context& context) {
    const auto& parts = candidate.declaration->name.parts;
    const Word qualifier = unit_.word(parts[parts.size() - 2].identifier);
    const Scopes searched = outline_.with_nominated(outline_.resolve_namespace(
        outline_.visible_from(candidate.entry->scope), candidate.declaration->name, parts.size() - 2));
    const auto is_class = [&](Scope scope) {
      const Meaning* meaning = outline_.meaning_of(symbol(scope, qualifier));
      return meaning && meaning->has_class;
    };
    if (candidate.class_context || std::ranges::none_of(searched, is_class)) {
      context.is_in_unknown_class = true;
      return;
    }
    context.enclosing =
        &classes_.emplace_back(EnclosingClass{qualifier, {}, {}, outline_.may_have_bases(qualifier), nullptr});
    need(symbol(class_scope(qualifier), unit_.word(parts.back().identifier)));
    if (unit_.is_library(candidate.declaration->range.begin)) context.own_name = parts.back().identifier;
  }

  // Keep a type or a virtual function as far as a signature that nothing calls depends on it.
  void keep_as_declared(const Declaration& declaration, Context context) {
    const Range range = declaration.range;
    if (declaration.form == Form::kClass) {
      keep_code({range.begin, declaration.name.end}, context);
      keep_tokens({range.end - 1, range.end});
      return;
    }
    context.needs_definitions = !is_plain_signature(declaration);
    keep_code(range, context);
  }

  // Say whether a declaration only names types, and neither looks into them nor makes values of them.
  bool is_plain_signature(const Declaration& declaration) const {
    if (declaration.is_template || !declaration.body.empty() || unit_.contains(declaration.parameters, "="))
      return false;
    for (Position at = declaration.range.begin; at < declaration.range.end; ++at) {
      if (unit_.is_any(at, {"decltype", "sizeof", "alignof", "typename", "{"})) return false;
      if (unit_.is(at, ">") && unit_.is(at + 1, "::")) return false;
    }
    // An overrider may return a pointer to a derived class, which must then be defined.
    const bool is_overrider = declaration.form == Form::kFunction && !has_specifier(unit_, declaration, {"virtual"});
    return !(is_overrider && has_specifier(unit_, declaration, {"*", "&"}));
  }

  // Return the position of the declared name, unless the declaration refers to an earlier one by that name.
  Position unused_own_name(const Declaration& declaration) const {
    const Name& name = declaration.name;
    if (name.parts.size() != 1 || !name.parts[0].arguments.empty() || declaration.form == Form::kUsing) return 0;
    if (has_specifier(unit_, declaration, {"friend"})) return 0;
    if (declaration.is_template && declaration.template_parameters.empty()) return 0;
    return name.parts[0].identifier;
  }

  // A member brings its overloads with it, and its definition if that is outside the class.
  void note_kept_member(const Declaration& member, const Context& context) {
    for (const Word name : declared_names(unit_, member)) {
      need(symbol(class_scope(context.enclosing->name), name));
      need(symbol(kMentioned, name));
    }
  }

  void note_kept_entry(const Entry& entry, const Context& context, bool is_declared_only) {
    // Argument-dependent look-up searches the namespaces of classes and enums. A typedef may define one too.
    const Declaration& declaration = entry.declaration;
    const Form form = declaration.form;
    bool may_define_type = form != Form::kFunction && form != Form::kUsing && form != Form::kVariable;
    if (form == Form::kAlias) may_define_type = unit_.contains(declaration.range, "{");
    Scopes relatives = may_define_type && !is_declared_only ? Scopes{entry.scope} : Scopes{};
    if (!relatives.empty()) {
      // Code can have a value of a type that it never names, such as an enumerator. The type's gates must open too.
      for (const Word name : declared_names(unit_, declaration)) {
        need(symbol(kMentioned, name));
        need(symbol(entry.scope, name));
      }
    }
    for (size_t index = 0; index < relatives.size(); ++index) {
      need(symbol(kAssociated, relatives[index]));
      add_unique(relatives, outline_.namespaces[relatives[index]].inline_relatives);
    }
    // Any code may use any operator.
    for (const Scope scope : context.visible) need(symbol(scope, operator_word_));
    if (entry.declaration.form == Form::kFunction && entry.declaration.body.empty() && entry.declaration.has_type) {
      // The function's definition comes later, and may be after the code that calls it.
      for (const Position other : outline_.functions_named(word_of(unit_, entry.declaration.name))) {
        if (worklist_.is_needed(symbol(kCalledLater, entry.declaration.range.begin))) need(symbol(kCalledLater, other));
      }
    }
  }

  void keep_class(const Candidate& candidate, Context context) {
    const Declaration& declaration = *candidate.declaration;
    const Range body = declaration.body;
    keep_code({declaration.range.begin, body.begin}, context);
    keep_tokens({body.begin, body.begin + 1});
    keep_code({body.end - 1, declaration.range.end}, context);

    const Word name = unit_.word(declaration.name.parts.back().identifier);
    EnclosingClass& enclosing =
        classes_.emplace_back(EnclosingClass{name, {name}, {}, declaration.has_bases, context.enclosing});
    context.enclosing = &enclosing;
    const Context& class_context = contexts_.emplace_back(context);
    const bool is_in_template = candidate.is_in_template || declaration.is_template;

    for (const ClassMember& member : members_.emplace_back(read_members(unit_, declaration))) {
      keep_tokens(member.label);
      offer_member({&member.declaration, candidate.entry, &class_context, is_in_template}, enclosing);
    }
  }

  void offer_member(Candidate candidate, EnclosingClass& enclosing) {
    const Declaration& member = *candidate.declaration;
    // The names of a typedef are only a guess, and `class X;` may stand for a class outside.
    const bool surely_declares = member.form == Form::kFunction || member.form == Form::kVariable;
    if (surely_declares && !has_specifier(unit_, member, {"friend"}))
      enclosing.members.insert(word_of(unit_, member.name));
    if (!surely_declares) {
      for (const Word name : declared_names(unit_, member)) enclosing.types.insert(name);
    }

    const bool is_users = !unit_.is_library(member.range.begin) || !unit_.is_library(member.range.end - 1);
    const bool is_wanted = is_users || belongs_in_support(candidate);
    offer(candidate, is_wanted ? Rules{{}} : rules_for_member(unit_, outline_, member, enclosing.name));
    if (is_virtual(unit_, member)) {
      // A virtual function has its place in the table even if nothing calls it.
      need(symbol(kVirtual, word_of(unit_, member.name)));
      need(symbol(kMentioned, word_of(unit_, member.name)));
      candidate.is_declared_only = member.body.empty();
      offer(candidate, {{}});
    }
  }

  // A support unit has every member of its ordinary classes, since it cannot know which ones will be called.
  bool belongs_in_support(const Candidate& member) const {
    const bool is_template = member.is_in_template || member.declaration->is_template;
    return request_.makes_support && !is_template && support_of(*member.entry);
  }

  void keep_code(Range range, const Context& context) {
    keep_tokens(range);
    for_each_use(unit_, outline_, range, context, [this](Symbol used) { need(used); });
  }

  void keep_tokens(Range range) { keep_range(result_.fates, range); }

  Unit& unit_;
  const Request& request_;
  Outline outline_;
  const Word operator_word_;
  std::unordered_map<Word, std::string> support_names_;
  std::unordered_set<const Entry*> host_only_;
  Worklist worklist_;  // Its items are the elements of `candidates_`.
  std::unordered_set<Word> kept_words_;
  Selection result_;

  // A deque keeps its elements in place as it grows.
  std::deque<Candidate> candidates_;
  std::deque<std::vector<ClassMember>> members_;
  std::deque<Context> contexts_;
  std::deque<EnclosingClass> classes_;
};

}  // namespace

Selection select(Unit& unit, const Request& request) {
  // The program ends soon after this, and freeing the selector's many small parts would take a tenth of its time.
  auto* selector = new Selector(unit, request);
  return selector->run();
}

}  // namespace kilnjit::pruner
