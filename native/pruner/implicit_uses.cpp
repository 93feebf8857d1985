#include "pruner/implicit_uses.h"

namespace kilnjit::pruner {
namespace {

// The compiler looks up these names for range-for, structured bindings, braced lists, typeid, new, <=>, coroutines,
// source_location, and the wrappers that nvcc generates for device lambdas.
constexpr std::string_view kInStd =
    "initializer_list type_info align_val_t nothrow nothrow_t destroying_delete_t tuple_size tuple_element "
    "strong_ordering weak_ordering partial_ordering source_location coroutine_traits coroutine_handle move forward";
constexpr std::string_view kTypesAndConstants =
    "type value less equal greater equivalent unordered __impl promise_type";
constexpr std::string_view kMethods =
    "begin end get from_address address await_ready await_suspend await_resume await_transform get_return_object "
    "get_return_object_on_allocation_failure "
    "initial_suspend final_suspend return_void return_value yield_value unhandled_exception";
constexpr std::string_view kCalls = "begin end get operator";
// Pragmas that can contain arbitrary expressions, or name any declaration.
constexpr std::string_view kPragmasWithCode[] = {"#pragma omp ",        "#pragma acc ",  "#pragma unroll",
                                                 "#pragma GCC unroll ", "#pragma weak ", "#pragma redefine_extname "};

std::unordered_set<Word> words_in_pragmas(Unit& unit) {
  std::unordered_set<Word> words;
  for (const Directive& directive : unit.directives) {
    // Skip library pragmas. Any name in them also appears in the surrounding code.
    if (unit.markers[directive.marker].is_library) continue;
    for (const std::string_view start : kPragmasWithCode) {
      if (!directive.text.starts_with(start)) continue;
      for (const Word word : unit.words_in(directive.text.substr(start.size()))) words.insert(word);
    }
  }
  return words;
}

}  // namespace

std::vector<Symbol> uses_in_every_scope(const SymbolTable& table, Word name) {
  std::vector<Symbol> uses = {symbol(kMember, name), symbol(kMentioned, name), symbol(kNamedAsValue, name)};
  for (Scope scope = 0; scope < table.namespaces.size(); ++scope) uses.push_back(symbol(scope, name));
  return uses;
}

std::vector<Symbol> implicit_uses(Unit& unit, const SymbolTable& table) {
  std::vector<Symbol> uses;
  const Scopes in_std = table.with_nominated(table.namespaces_named({kGlobal}, unit.word_for("std")));
  for (const Word name : unit.words_in(kInStd)) {
    uses.push_back(symbol(kMentioned, name));
    for (const Scope scope : in_std) uses.push_back(symbol(scope, name));
  }
  for (const Word name : unit.words_in(kTypesAndConstants)) uses.push_back(symbol(kMemberNotCalled, name));
  for (const Word name : unit.words_in(kMethods)) uses.push_back(symbol(kMember, name));
  for (const Word name : unit.words_in(kCalls)) {
    uses.push_back(symbol(kCalled, name));
    uses.push_back(symbol(kMentioned, name));
  }
  for (const Word name : words_in_pragmas(unit)) append(uses, uses_in_every_scope(table, name));
  return uses;
}

}  // namespace kilnjit::pruner
