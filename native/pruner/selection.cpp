#include "pruner/selection.h"

#include <algorithm>

#include "pruner/completion.h"
#include "pruner/implicit_uses.h"
#include "pruner/policy.h"
#include "pruner/stubs.h"
#include "pruner/worklist.h"

namespace kilnjit::pruner {
namespace {

// Groups the declarations by when they are *offered*: added to the worklist, with rules for when to keep them. Roots,
// which are kept even if nothing names them, are offered first. Most others wait until kept code mentions their name,
// and few are ever mentioned. Computing every declaration's rules up front would dominate the run time.
struct DeclarationIndex {
  DeclarationIndex(const Unit& unit, const SymbolTable& table, const Policy& policy) : by_name(unit.word_count()) {
    for (const Entry& entry : table.entries) {
      const Declaration& declaration = entry.declaration;
      if (declaration.form == Form::kNamespaceReference) continue;
      if (policy.is_root(entry)) {
        roots.push_back(&entry);
        continue;
      }
      if (unit.has_users_text(declaration.range)) users_others.push_back(&entry);
      const bool is_member = declaration.name.parts.size() > 1 && declaration.form != Form::kUsing;
      const bool is_kept_by_name = !is_member || (declaration.form == Form::kFunction && declaration.has_type);
      if (declaration.name.is_operator || !is_kept_by_name) {
        always_offered.push_back(&entry);
      } else {
        for (const Word name : declared_names(unit, declaration)) by_name[name].push_back(&entry);
      }
    }
  }

  std::vector<const Entry*> roots;
  std::vector<const Entry*> always_offered;        // These may be needed even if no code mentions their name.
  std::vector<const Entry*> users_others;          // The user's declarations that are not roots.
  std::vector<std::vector<const Entry*>> by_name;  // The rest, which are offered once their name is mentioned.
};

// A Selector makes one pass over a translation unit, and marks the tokens to keep.
class Selector {
 public:
  Selector(Unit& unit, SymbolTable& table, const Options& options, const DeclarationIndex& declarations, Policy& policy,
           Reach reach)
      : unit_(unit),
        table_(table),
        options_(options),
        declarations_(declarations),
        policy_(policy),
        reach_(reach),
        operator_word_(unit.word_for("operator")),
        edits_(unit.tokens.size(), Edit::kDrop),
        is_kept_whole_(unit.tokens.size()) {
    for (const std::string& name : options.kept_names) kept_words_.insert(unit.word_for(name));
  }

  void follow_names() {
    need_unwritten_names();
    for (const Entry* entry : declarations_.roots) offer({&entry->declaration, entry}, {{}});
    for (const Entry* entry : declarations_.always_offered) offer_entry(*entry);
    if (!policy_.is_guessing()) {
      for (const Entry* entry : declarations_.users_others) keep_users_declaration(*entry);
    }
    while (true) {
      if (!mentioned_.empty()) {
        const Entry* entry = mentioned_.back();
        mentioned_.pop_back();
        offer_entry(*entry);
      } else if (const auto ready = worklist_.take_ready()) {
        keep(candidates_[*ready]);
      } else {
        return;
      }
    }
  }

  Edits completed_edits() {
    complete(unit_, table_, worklist_, options_.purpose == Purpose::kHostCode, edits_);
    return std::move(edits_);
  }

 private:
  // A Candidate is a declaration in a namespace, or a member of a kept class.
  struct Candidate {
    const Declaration* declaration;
    const Entry* entry;                      // The declaration itself, or the outermost class around it.
    const Context* class_context = nullptr;  // Null except for a class member.
    bool is_in_template = false;
    Depth depth = Depth::kDefinition;
    bool gets_braces = false;  // The function is called with a braced list.
  };

  void need_unwritten_names() {
    for (const Symbol used : implicit_uses(unit_, table_)) need(used);
    for (const std::string& name : options_.global_names) {
      need(symbol(kMentioned, unit_.word_for(name)));
      for (const Scope scope : table_.visible_from(kGlobal)) need(symbol(scope, unit_.word_for(name)));
    }
    for (const Word word : kept_words_) {
      for (const Symbol used : uses_in_every_scope(table_, word)) need(used);
    }
  }

  // Keep one of the user's non-root declarations. An unused function needs only forward declarations of its types.
  void keep_users_declaration(const Entry& entry) {
    const Depth depth = is_plain_free_function(unit_, entry.declaration) ? Depth::kDeclaration : Depth::kDefinition;
    offer({&entry.declaration, &entry, nullptr, false, depth}, {{}});
  }

  void offer_entry(const Entry& entry) {
    const Declaration& declaration = entry.declaration;
    const Rules rules = rules_for_entry(unit_, table_, entry, reach_for(entry));
    offer({&declaration, &entry, nullptr, false}, rules);

    for (const Depth depth : {Depth::kStub, Depth::kDeclaration}) {
      offer({&declaration, &entry, nullptr, false, depth}, rules_at_depth(unit_, entry, rules, depth));
    }
  }

  Reach reach_for(const Entry& entry) const {
    const auto& parts = entry.declaration.name.parts;
    return !parts.empty() && kept_words_.contains(unit_.word(parts.back().identifier)) ? Reach::kByName : reach_;
  }

  void offer(const Candidate& candidate, const Rules& rules) {
    if (rules.empty()) return;
    candidates_.push_back(candidate);
    worklist_.offer(rules);
  }

  void need(Symbol wanted) {
    if (!worklist_.need(wanted) || scope_of(wanted) != kMentioned) return;
    const Word name = name_of(wanted);
    if (name < declarations_.by_name.size()) append(mentioned_, declarations_.by_name[name]);
  }

  void keep(Candidate candidate) {
    const Declaration& declaration = *candidate.declaration;
    const Entry& entry = *candidate.entry;
    const bool is_member = candidate.class_context;
    if (!is_member && is_using_operator(declaration)) {
      const Scopes sources = table_.scopes_to_search(entry.scope, declaration.name, declaration.name.parts.size() - 1);
      for (const Scope source : sources) need(symbol(source, word_of(unit_, declaration.name)));
      return;
    }
    const bool has_members = declaration.is_class_definition();
    if (candidate.depth == Depth::kStub && has_members && !can_be_stub(unit_, declaration)) {
      candidate.depth = Depth::kDefinition;
    }
    const bool is_whole = candidate.depth == Depth::kDefinition;
    if (is_kept_whole_[declaration.range.begin]) return;
    const bool is_in_stub = is_member && candidate.class_context->stub_name;
    if (is_in_stub && is_kept_whole_[entry.declaration.range.begin]) return;  // The class is already kept in full.
    const bool is_unlikely_overload = is_whole && !candidate.gets_braces && policy_.is_unlikely_overload(declaration);
    is_kept_whole_[declaration.range.begin] = is_whole && !is_unlikely_overload && !is_in_stub;
    if (is_unlikely_overload) {
      // This overload is not expected to be chosen, so keep its parameter types only as stubs: classes cut down to
      // their constructors (stubs.h). A braced argument may need a chain of constructors that the stubs lack. So offer
      // the function again, to be kept in full if a call passes braces.
      candidate.gets_braces = true;
      offer(candidate, {{{symbol(kCalledWithBraces, word_of(unit_, declaration.name))}}});
    }

    Context context = context_for(candidate);
    if (!is_member && is_whole) note_kept_entry(entry);
    if (is_member && is_whole) note_kept_member(declaration, context);
    // Uses of operators are not tracked, so assume that all visible operators are used.
    for (const Scope scope : context.visible) need(symbol(scope, operator_word_));

    if (has_members && candidate.depth != Depth::kDeclaration) {
      keep_class(candidate, context);
    } else if (is_whole) {
      const Found found = {declaration, entry, context.enclosing, is_member, candidate.is_in_template};
      context.is_unlikely_overload = is_unlikely_overload;
      keep_as(policy_.action_for(found), declaration, context);
    } else {
      keep_as_declared(declaration, context, candidate.depth);
    }
  }

  void keep_as(BodyAction action, const Declaration& declaration, const Context& context) {
    const Range range = declaration.range;
    if (action == BodyAction::kRemove) return keep_without_body(declaration, context);
    if (action == BodyAction::kEmpty) {
      keep_code({range.begin, declaration.body.begin}, context);
      edits_[declaration.body.begin] = Edit::kToEmptyBody;
      return;
    }
    keep_code(range, context);
    if (action == BodyAction::kEmit) edits_[first_specifier(unit_, declaration)] = Edit::kPrependUsed;
    if (action == BodyAction::kSkipInstantiation) edits_[range.begin] = Edit::kPrependExtern;
  }

  void keep_without_body(const Declaration& function, const Context& context) {
    // Drop an out-of-class definition, since the class declares the member. A specialization must stay declared,
    // because the class does not declare it.
    const bool is_specialization =
        unit_.is(function.range.begin, "template") && unit_.is(function.range.begin + 2, ">");
    if (function.name.parts.size() > 1 && !is_specialization) return;
    keep_code({function.range.begin, function.body.begin}, context);
    edits_[function.body.begin] = Edit::kToSemicolon;
    // Mark a virtual function `inline`. Otherwise it could become the class's key function, whose definition decides
    // where the vtable is emitted. With the definition removed, there would be no vtable.
    const bool is_inline = has_specifier(unit_, function, {"inline", "__inline", "__inline__"});
    const bool may_be_virtual =
        context.enclosing && !is_template(unit_, function) && table_.may_be_polymorphic(context.enclosing->name);
    if (may_be_virtual && !is_inline) edits_[first_specifier(unit_, function)] = Edit::kPrependInline;
  }

  Context context_for(const Candidate& candidate) {
    const Declaration& declaration = *candidate.declaration;
    Context context = candidate.class_context ? *candidate.class_context : Context{};
    if (!candidate.class_context) context.visible = table_.visible_from(candidate.entry->scope);
    context = context_of(unit_, table_, declaration, context);
    const bool is_library = unit_.is_library(declaration.range.begin);
    context.own_name = is_library || candidate.depth != Depth::kDefinition ? unused_own_name(unit_, declaration) : 0;
    context.hides_names = is_library || reach_ == Reach::kLikely;
    if (declaration.name.parts.size() > 1 && declaration.form != Form::kUsing)
      enter_class_of_definition(candidate, context);
    return context;
  }

  // Names in an out-of-class definition, such as `Tensor::add`, are looked up in that class.
  void enter_class_of_definition(const Candidate& candidate, Context& context) {
    const Name& name = candidate.declaration->name;
    const Word qualifier = unit_.word(name.qualifier());
    const Scopes searched = table_.scopes_to_search(candidate.entry->scope, name, name.parts.size() - 2);
    const auto is_class = [&](Scope scope) {
      const SymbolInfo* info = table_.info_of(symbol(scope, qualifier));
      return info && info->has_class;
    };
    if (candidate.class_context || std::ranges::none_of(searched, is_class)) {
      context.is_in_unknown_class = true;
      return;
    }
    context.enclosing =
        &classes_.emplace_back(EnclosingClass{qualifier, {}, {}, table_.may_have_bases(qualifier), nullptr});
    need(symbol(class_scope(qualifier), unit_.word(name.last())));
    if (unit_.is_library(candidate.declaration->range.begin)) context.own_name = name.last();
  }

  // Keep a declaration in reduced form: a class becomes a forward declaration, and a function loses its body.
  void keep_as_declared(const Declaration& declaration, Context context, Depth depth) {
    const Range range = declaration.range;
    if (declaration.form == Form::kClass) {
      keep_code({range.begin, declaration.name.end}, context);
      keep_range(edits_, {range.end - 1, range.end});
      return;
    }
    const bool is_constructor_of_stub = declaration.form == Form::kFunction && depth == Depth::kStub;
    context.is_unlikely_overload = is_constructor_of_stub;
    if (!is_constructor_of_stub && is_plain_signature(unit_, declaration)) context.depth = depth;
    if (declaration.body.empty()) {
      keep_code(range, context);
    } else {
      keep_without_body(declaration, context);
    }
    // A stub has a non-trivial destructor, so its constructors cannot be constexpr.
    for (Position at = declaration.head.begin; is_constructor_of_stub && at < declaration.head.end; ++at) {
      if (unit_.is_any(at, {"constexpr", "consteval"})) edits_[at] = Edit::kErase;
    }
  }

  // Keeping a member also keeps its overloads, and any definition outside the class.
  void note_kept_member(const Declaration& member, const Context& context) {
    for (const Word name : declared_names(unit_, member)) {
      need(symbol(class_scope(context.enclosing->name), name));
      need(symbol(kMentioned, name));
    }
  }

  void note_kept_entry(const Entry& entry) {
    // Argument-dependent look-up searches the namespaces of classes and enums. Typedefs can define such types too.
    const Declaration& declaration = entry.declaration;
    const Form form = declaration.form;
    bool may_define_type = form != Form::kFunction && form != Form::kUsing && form != Form::kVariable;
    if (form == Form::kAlias) may_define_type = unit_.contains(declaration.range, "{");
    if (may_define_type) {
      // Mark the type as needed even if no code names it. Code can get a value of it anyway, e.g. from an enumerator.
      for (const Word name : declared_names(unit_, declaration)) {
        need(symbol(kMentioned, name));
        need(symbol(entry.scope, name));
      }
      Scopes relatives = {entry.scope};
      for (size_t index = 0; index < relatives.size(); ++index) {
        need(symbol(kAssociated, relatives[index]));
        add_unique(relatives, table_.namespaces[relatives[index]].inline_relatives);
      }
    }
    if (form == Form::kFunction && declaration.body.empty() && declaration.has_type) {
      // This is only a declaration. If it is called, keep the definition too, even though that may follow the call.
      for (const Position other : table_.functions_named(word_of(unit_, declaration.name))) {
        if (worklist_.is_needed(symbol(kCalledLater, declaration.range.begin))) need(symbol(kCalledLater, other));
      }
    }
  }

  void keep_class(const Candidate& candidate, Context context) {
    const Declaration& declaration = *candidate.declaration;
    const Range body = declaration.body;
    const bool is_stub = candidate.depth == Depth::kStub;
    if (is_stub) context.own_name = declaration.name.last();
    keep_code({declaration.range.begin, declaration.name.end}, context);
    Context for_bases = context;
    const Range bases = {declaration.name.end, body.begin};
    if (only_names_types(unit_, bases) && !unit_.contains(bases, "<")) for_bases.depth = candidate.depth;
    keep_code(bases, for_bases);
    keep_range(edits_, {body.begin, body.begin + 1});
    keep_code({body.end - 1, declaration.range.end}, context);
    if (is_stub) edits_[body.end - 1] = Edit::kCloseStub;

    const Word name = unit_.word(declaration.name.last());
    EnclosingClass& enclosing =
        classes_.emplace_back(EnclosingClass{name, {name}, {}, declaration.has_bases, context.enclosing});
    context.enclosing = &enclosing;
    if (is_stub) context.stub_name = name;
    const Context& class_context = contexts_.emplace_back(context);
    const bool is_in_template = candidate.is_in_template || declaration.is_template;

    for (const ClassMember& member : members_.emplace_back(read_members(unit_, declaration))) {
      keep_range(edits_, member.label);
      const Candidate offered = {&member.declaration, candidate.entry, &class_context, is_in_template};
      note_member(unit_, member.declaration, enclosing);
      if (is_stub) {
        offer_member_of_stub(offered, name);
      } else {
        offer_member(offered, name);
      }
    }
  }

  void offer_member_of_stub(Candidate candidate, Word class_name) {
    const Declaration& member = *candidate.declaration;
    if (gives_constructor(unit_, member)) {
      candidate.depth = Depth::kStub;
      return offer(candidate, rules_for_constructor_of_stub(unit_, table_, {member, candidate.entry->scope}));
    }
    const bool is_type = member.form == Form::kAlias || member.form == Form::kClass || member.form == Form::kEnum;
    if (!is_type && !has_specifier(unit_, member, {"static"})) return;
    if (has_specifier(unit_, member, {"friend"})) return;
    if (member.form == Form::kAlias) candidate.depth = Depth::kStub;
    Condition names;
    for (const Word name : declared_names(unit_, member)) names.push_back(symbol(class_scope(class_name), name));
    offer(candidate, {{names}});
  }

  void offer_member(Candidate candidate, Word class_name) {
    const Declaration& member = *candidate.declaration;
    const bool is_users = !unit_.is_library(member.range.begin) || !unit_.is_library(member.range.end - 1);
    if (is_users || (!candidate.is_in_template && policy_.is_wholly_supported(*candidate.entry, member))) {
      offer(candidate, {{}});
    } else {
      offer(candidate, rules_for_member(unit_, table_, {member, candidate.entry->scope}, class_name, reach_));
    }
    if (is_virtual(unit_, member)) {
      // A virtual function has a slot in the vtable even if nothing calls it.
      need(symbol(kVirtual, word_of(unit_, member.name)));
      need(symbol(kMentioned, word_of(unit_, member.name)));
      if (member.body.empty()) candidate.depth = Depth::kDeclaration;
      offer(candidate, {{}});
    }
  }

  void keep_code(Range range, const Context& context) {
    keep_range(edits_, range);
    for_each_use(unit_, table_, range, context, [this](Symbol used) { need(used); });
  }

  Unit& unit_;
  SymbolTable& table_;
  const Options& options_;
  const DeclarationIndex& declarations_;
  Policy& policy_;
  const Reach reach_;
  const Word operator_word_;
  Edits edits_;
  std::vector<bool> is_kept_whole_;      // Indexed by a declaration's first token.
  Worklist worklist_;                    // The worklist's item numbers are indices into `candidates_`.
  std::vector<const Entry*> mentioned_;  // Entries that kept code has named, waiting to be offered.
  std::unordered_set<Word> kept_words_;

  // Deques, so that pointers to the elements stay valid.
  std::deque<Candidate> candidates_;
  std::deque<std::vector<ClassMember>> members_;
  std::deque<Context> contexts_;
  std::deque<EnclosingClass> classes_;
};

}  // namespace

Selection select(Unit& unit, const Options& options) {
  // Leak the objects made with `new`. The program ends soon, and freeing them would take a tenth of its run time.
  SymbolTable& table = *new SymbolTable(unit);
  Policy policy(unit, table, options);
  const DeclarationIndex& declarations = *new DeclarationIndex(unit, table, policy);
  // Output that holds only kernels is small, so there the guessing pass can afford to keep every possibly called body.
  const Reach guess = options.keeps_all_bodies || options.wants_only_kernels() ? Reach::kPossible : Reach::kLikely;
  const auto search = [&](Pass pass, Reach reach) -> Selector& {
    policy.start(pass);
    Selector& selector = *new Selector(unit, table, options, declarations, policy, reach);
    selector.follow_names();
    return selector;
  };
  if (!options.supported_files.empty()) search(Pass::kSupported, guess);
  search(Pass::kGuess, guess);
  Selector& selector = search(Pass::kFinal, Reach::kPossible);
  return {selector.completed_edits(), policy.usable_support, policy.supported_functions};
}

}  // namespace kilnjit::pruner
