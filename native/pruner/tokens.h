// Splits preprocessed C++ into tokens, and remembers which file and line each one came from.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "pruner/libraries.h"

namespace kilnjit::pruner {

// A Word is an interned string: identifiers with the same spelling have the same Word.
using Word = uint32_t;
// A Position is the index of a token.
using Position = uint32_t;

// A Range covers the tokens from `begin` up to, but not including, `end`.
struct Range {
  Position begin = 0;
  Position end = 0;
  bool empty() const { return begin == end; }
  bool contains(Position at) const { return begin <= at && at < end; }
};

enum class Kind : uint8_t {
  kIdentifier,
  kTypeKeyword,  // Such as `int` or `auto`.
  kSpecifier,    // Such as `const` or `static`. It is part of a declaration, but is not the type.
  kAttribute,    // Such as `__attribute__` or `alignas`. Always followed by parentheses.
  kKeyword,      // Any other keyword.
  kPunctuation,
  kLiteral,
  kUserLiteral,  // A literal with a user-defined suffix, such as "x"_a.
};

struct Token {
  uint32_t offset;  // Where the token starts in the text.
  uint32_t length;
  Word word;
  Position partner;  // For a bracket, the position of its match.
  uint32_t line;
  uint32_t marker;  // An index into Unit::markers.
};

// A Marker is a line of the form `# 12 "file.h" 3`, which says where the following text came from.
struct Marker {
  std::string_view quoted_file;
  bool is_system;   // The compiler gives no warnings for this text.
  bool is_library;  // The file is a library's header (see libraries.h), so its declarations may be dropped.
};

// A UsersMacro is a `#define` or an `#undef` in one of the user's files. Preprocessing with -dD preserves these lines.
struct UsersMacro {
  std::string_view name;
  Position next_token;
  uint32_t marker;
};

// A Directive is any other line that starts with `#`. Nearly all of them are pragmas.
struct Directive {
  std::string_view text;
  Position next_token;
  uint32_t line;
  uint32_t marker;
};

// A tokenized translation unit.
class Unit {
 public:
  // Throws std::runtime_error if the text cannot be split into tokens.
  Unit(std::string preprocessed, const Libraries& libraries);
  Unit(const Unit&) = delete;

  Word word_for(std::string_view spelling);
  // Intern and return each word in `code`. New words are classified as `kind`.
  std::vector<Word> words_in(std::string_view code, Kind kind = Kind::kIdentifier);
  size_t word_count() const { return spellings_.size(); }
  std::string_view text_of(Word word) const { return spellings_[word]; }
  Word word(Position at) const { return tokens[at].word; }
  Kind kind(Position at) const { return kinds_[tokens[at].word]; }
  std::string_view spelling(Position at) const { return {text.data() + tokens[at].offset, tokens[at].length}; }
  // Checking the length and the first character avoids nearly every call to memcmp.
  bool is(Position at, std::string_view expected) const {
    const Token& token = tokens[at];
    return token.length == expected.size() && text[token.offset] == expected[0] && spelling(at) == expected;
  }
  bool is_any(Position at, std::initializer_list<std::string_view> expected) const {
    return std::ranges::any_of(expected, [&](std::string_view one) { return is(at, one); });
  }
  bool is_identifier(Position at) const { return kind(at) == Kind::kIdentifier; }
  bool opens_group(Position at) const { return tokens[at].partner > at; }
  bool is_library(Position at) const { return markers[tokens[at].marker].is_library; }
  bool has_users_text(Range range) const;
  // Return the position after the token, or after the whole group if the token is an opening bracket.
  Position after(Position at) const { return (opens_group(at) ? tokens[at].partner : at) + 1; }
  bool contains(Range range, std::string_view expected) const;

  const std::string text;
  // Both ends are padded with empty tokens, so that code may look a little way back or ahead without a bounds check.
  std::vector<Token> tokens;
  Range all;
  std::vector<Marker> markers;
  std::vector<Directive> directives;
  std::vector<UsersMacro> users_macros;
  std::vector<uint32_t> included_by_libraries;  // The markers at which a library includes a non-library file.

 private:
  void tokenize();
  void read_directive(std::string_view line);
  void read_marker(std::string_view line);
  void add_token(size_t begin, size_t end, Word word);
  void close_bracket(Position closing, char opening);
  Word intern(std::string_view spelling, Kind kind);

  const Libraries& libraries_;
  std::vector<std::string_view> spellings_;
  std::vector<Kind> kinds_;
  std::vector<Word> table_;  // An open-addressed hash table of words. Zero is a free slot.
  std::vector<Position> open_brackets_;
  std::vector<bool> include_stack_;  // For each open file, whether it belongs to a library.
  uint32_t line_ = 1;
};

template <class Item>
void append(std::vector<Item>& items, const std::vector<Item>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

}  // namespace kilnjit::pruner
