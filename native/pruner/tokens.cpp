#include "pruner/tokens.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <stdexcept>

namespace kilnjit::pruner {
namespace {

constexpr size_t kPadding = 8;
constexpr size_t kTableSize = 1 << 20;  // A unit that includes all of torch has about 100,000 different words.

// Punctuation and literals are never looked up by spelling, so all tokens of each such kind share one Word (string id).
enum : Word { kNoWord, kPunctuationWord, kLiteralWord, kUserLiteralWord };

constexpr std::string_view kTypeKeywords =
    "void bool char wchar_t char8_t char16_t char32_t short int long float double signed unsigned __signed__ __int128 "
    "auto __complex__ _Complex";
constexpr std::string_view kSpecifiers =
    "const volatile static extern inline __inline __inline__ mutable constexpr consteval constinit virtual explicit "
    "friend typedef typename register __thread thread_local __restrict __restrict__ __const __volatile__ __extension__";
constexpr std::string_view kAttributes = "__attribute__ __attribute alignas __declspec asm __asm __asm__";
constexpr std::string_view kOtherKeywords =
    "alignof break case catch class concept const_cast continue decltype __decltype __typeof __typeof__ default delete "
    "do dynamic_cast else enum false for goto if namespace new noexcept nullptr operator private protected public "
    "reinterpret_cast requires return sizeof static_assert static_cast struct switch template this throw true try "
    "typeid union using while and or not xor bitand bitor compl not_eq and_eq or_eq xor_eq co_await co_return co_yield "
    "__real__ __real __imag__ __imag __alignof__ __alignof typeof _Atomic";
// `>>` is left as two tokens, since it may close two lists of template arguments.
constexpr std::string_view kLongPunctuation[] = {"...", "<=>", "::", "->", "<<", "<=", ">=", "==", "!=", "&&", "||"};

constexpr auto kIsWordCharacter = [] {
  std::array<bool, 256> table{};
  for (int c = 0; c < 256; ++c) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    table[c] = is_letter || (c >= '0' && c <= '9') || c == '_' || c == '$' || c >= 0x80 || c == '\\';
  }
  return table;
}();

bool is_word_character(char c) { return kIsWordCharacter[static_cast<unsigned char>(c)]; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

size_t end_of_word(const std::string& text, size_t at) {
  while (is_word_character(text[at])) ++at;
  return at;
}

size_t end_of_number(const std::string& text, size_t at) {
  for (++at;; ++at) {
    const char c = text[at];
    const bool is_sign = (c == '+' || c == '-') && std::string_view("eEpP").find(text[at - 1]) != std::string::npos;
    const bool is_separator = c == '\'' && is_word_character(text[at + 1]);
    if (!is_word_character(c) && c != '.' && !is_sign && !is_separator) return at;
  }
}

// Say whether a number may end in a user-defined suffix, as 10ms does. A false positive is harmless.
bool has_user_suffix(std::string_view number) {
  const bool is_hex = number.starts_with("0x") || number.starts_with("0X");
  const char* built_in = is_hex ? "0123456789abcdefABCDEFxXpP.+-'uUlL" : "0123456789bBeEfF.+-'uUlL";
  return number.find_first_not_of(built_in) != std::string::npos;
}

size_t end_of_quoted(const std::string& text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != text[quote] && text[at] != '\n') at += text[at] == '\\' ? 2 : 1;
  if (at >= text.size() || text[at] == '\n') throw std::runtime_error("a quotation is not closed");
  return at + 1;
}

size_t end_of_raw_string(const std::string& text, size_t quote) {
  const size_t parenthesis = text.find('(', quote);
  const std::string delimiter = text.substr(quote + 1, parenthesis - quote - 1);
  const std::string closing = ")" + delimiter + "\"";
  const size_t end = text.find(closing, parenthesis);
  if (end == std::string::npos) throw std::runtime_error("a raw string is not closed");
  return end + closing.size();
}

bool is_string_prefix(std::string_view word) {
  if (word.ends_with('R')) word.remove_suffix(1);
  return word.empty() || word == "L" || word == "u" || word == "U" || word == "u8";
}

size_t punctuation_length(std::string_view rest) {
  if (rest[0] == '(' || rest[0] == ')' || rest[0] == ',' || rest[0] == ';') return 1;  // The commonest cases.
  for (const std::string_view candidate : kLongPunctuation) {
    if (candidate[0] == rest[0] && rest.starts_with(candidate)) return candidate.size();
  }
  return 1;
}

}  // namespace

Unit::Unit(std::string preprocessed, const Libraries& libraries)
    : text(std::move(preprocessed)), libraries_(libraries), table_(kTableSize) {
  if (text.size() > std::numeric_limits<int32_t>::max()) throw std::runtime_error("the input is larger than 2 GiB");
  spellings_.resize(4);
  kinds_ = {Kind::kPunctuation, Kind::kPunctuation, Kind::kLiteral, Kind::kUserLiteral};
  words_in(kTypeKeywords, Kind::kTypeKeyword);
  words_in(kSpecifiers, Kind::kSpecifier);
  words_in(kAttributes, Kind::kAttribute);
  words_in(kOtherKeywords, Kind::kKeyword);
  markers.push_back({"\"<unknown>\"", false, false});
  include_stack_.push_back(false);
  tokens.reserve(text.size() / 4);

  tokens.insert(tokens.end(), kPadding, Token{});
  all.begin = tokens.size();
  tokenize();
  all.end = tokens.size();
  tokens.insert(tokens.end(), kPadding, Token{});
}

Word Unit::word_for(std::string_view spelling) { return intern(spelling, Kind::kIdentifier); }

std::vector<Word> Unit::words_in(std::string_view code, Kind kind) {
  std::vector<Word> words;
  for (auto end = code.begin(); end != code.end();) {
    const auto begin = std::find_if(end, code.end(), is_word_character);
    end = std::find_if_not(begin, code.end(), is_word_character);
    if (begin != end) words.push_back(intern(std::string_view(begin, end), kind));
  }
  return words;
}

bool Unit::contains(Range range, std::string_view expected) const {
  for (Position at = range.begin; at < range.end; ++at) {
    if (is(at, expected)) return true;
  }
  return false;
}

bool Unit::has_users_text(Range range) const {
  const auto first = markers.begin() + tokens[range.begin].marker;
  const auto last = markers.begin() + tokens[range.end - 1].marker;
  return !std::all_of(first, last + 1, [](const Marker& marker) { return marker.is_library; });
}

void Unit::tokenize() {
  const std::string_view view = text;
  bool is_line_start = true;
  for (size_t at = 0; at < text.size();) {
    const char c = text[at];
    if (c == '\n') {
      ++line_;
      is_line_start = true;
    }
    if (static_cast<unsigned char>(c) <= ' ') {
      ++at;
      continue;
    }
    const size_t begin = at;
    if (c == '#' && is_line_start) {
      at = std::min(text.find('\n', at), text.size());
      read_directive(view.substr(begin, at - begin));
      continue;
    }
    is_line_start = false;
    if (is_digit(c) || (c == '.' && is_digit(text[at + 1]))) {
      at = end_of_number(text, at);
      add_token(begin, at, has_user_suffix(view.substr(begin, at - begin)) ? kUserLiteralWord : kLiteralWord);
      continue;
    }
    at = end_of_word(text, at);
    const std::string_view word = view.substr(begin, at - begin);
    if ((text[at] == '"' || text[at] == '\'') && is_string_prefix(word)) {
      const size_t suffix = word.ends_with('R') ? end_of_raw_string(text, at) : end_of_quoted(text, at);
      at = end_of_word(text, suffix);
      add_token(begin, at, at > suffix ? kUserLiteralWord : kLiteralWord);
      line_ += std::count(text.begin() + begin, text.begin() + at, '\n');
    } else if (!word.empty()) {
      add_token(begin, at, intern(word, Kind::kIdentifier));
    } else {
      at += punctuation_length(view.substr(at));
      add_token(begin, at, kPunctuationWord);
    }
  }
}

void Unit::read_directive(std::string_view line) {
  const Position next_token = tokens.size();
  if (line.size() > 2 && is_digit(line[2]) && line.find('"') != std::string::npos) {
    read_marker(line);
  } else if (!line.starts_with("#define ") && !line.starts_with("#undef ")) {
    directives.push_back({line, next_token, line_, uint32_t(markers.size() - 1)});
  } else if (!markers.back().is_library && !markers.back().quoted_file.starts_with("\"<")) {  // Skip <command-line>.
    line.remove_prefix(line.find(' ') + 1);
    users_macros.push_back({line.substr(0, line.find_first_of(" (")), next_token, uint32_t(markers.size() - 1)});
  }
}

void Unit::read_marker(std::string_view line) {
  const size_t opening_quote = line.find('"');
  const size_t after_quote = line.rfind('"') + 1;
  const std::string_view quoted_file = line.substr(opening_quote, after_quote - opening_quote);
  const auto has_flag = [&](char flag) { return line.find(flag, after_quote) != std::string::npos; };
  // Flag 1 enters a file, 2 returns to a file, and 3 marks a system header. Decide on entry whether a file belongs to a
  // library, because #line can change the file's name later.
  if (has_flag('1')) {
    const bool is_library_file = is_in_library(libraries_, quoted_file.substr(1, quoted_file.size() - 2));
    if (include_stack_.back() && !is_library_file) included_by_libraries.push_back(markers.size());
    include_stack_.push_back(is_library_file);
  }
  if (has_flag('2') && include_stack_.size() > 1) include_stack_.pop_back();
  markers.push_back({quoted_file, has_flag('3') || include_stack_.back(), include_stack_.back()});
  std::from_chars(line.data() + 2, line.data() + line.size(), line_);
  --line_;  // The marker gives the number of the next line.
}

void Unit::add_token(size_t begin, size_t end, Word word) {
  const Position position = tokens.size();
  tokens.push_back({uint32_t(begin), uint32_t(end - begin), word, 0, line_, uint32_t(markers.size() - 1)});
  const char c = text[begin];
  if (c == '(' || c == '[' || c == '{') {
    open_brackets_.push_back(position);
  } else if (c == ')' || c == ']' || c == '}') {
    close_bracket(position, c == ')' ? '(' : c == ']' ? '[' : '{');
  }
}

// An unmatched bracket gets no partner, and pruning goes on. The compiler will report it, and sooner in pruned code.
void Unit::close_bracket(Position closing, char opening) {
  const auto matches = [&](Position at) { return text[tokens[at].offset] == opening; };
  const auto match = std::find_if(open_brackets_.rbegin(), open_brackets_.rend(), matches);
  if (match == open_brackets_.rend()) return;
  // A stray `)` or `]` must not close the braces around it.
  if (match != open_brackets_.rbegin() && opening != '{') return;
  tokens[closing].partner = *match;
  tokens[*match].partner = closing;
  open_brackets_.erase(std::prev(match.base()), open_brackets_.end());
}

Word Unit::intern(std::string_view spelling, Kind kind) {
  size_t slot = std::hash<std::string_view>()(spelling) % kTableSize;
  while (table_[slot] != kNoWord) {
    if (spellings_[table_[slot]] == spelling) return table_[slot];
    slot = (slot + 1) % kTableSize;
  }
  if (spellings_.size() > kTableSize / 4 * 3) throw std::runtime_error("the input has too many different names");
  table_[slot] = spellings_.size();
  spellings_.push_back(spelling);
  kinds_.push_back(kind);
  return table_[slot];
}

}  // namespace kilnjit::pruner
