#include "pruner/edits.h"

#include <algorithm>

namespace kilnjit::pruner {
namespace {

// An *attached* pragma applies only to the next statement or declaration, and is dropped along with that code. Every
// other pragma is kept, since it may change the compiler's state or declare something.
constexpr std::string_view kAttachedPragmas[] = {"#pragma unroll",
                                                 "#pragma nounroll",
                                                 "#pragma GCC unroll",
                                                 "#pragma GCC ivdep",
                                                 "#pragma ivdep",
                                                 "#pragma omp",
                                                 "#pragma clang loop",
                                                 "#pragma nv_abi",
                                                 "#pragma nv_exec_check_disable",
                                                 "#pragma hd_warning_disable"};
// These pragmas match a prefix above, but must always be kept.
constexpr std::string_view kDeclaringPragmas[] = {"#pragma omp threadprivate",  "#pragma omp declare reduction",
                                                  "#pragma omp declare target", "#pragma omp declare mapper",
                                                  "#pragma omp begin",          "#pragma omp end",
                                                  "#pragma omp requires",       "#pragma omp allocate",
                                                  "#pragma omp assumes"};
constexpr uint32_t kMaxBlankLines = 4;

std::string replacement(Edit edit, const std::string& spelling) {
  switch (edit) {
    case Edit::kPrependUsed: return "__attribute__((used)) " + spelling;
    case Edit::kPrependInline: return "inline " + spelling;
    case Edit::kPrependExtern: return "extern " + spelling;
    case Edit::kErase: return "";
    case Edit::kCloseStub: return "private: struct __kilnjit_stub { ~__kilnjit_stub(); } __kilnjit_stub_member; }";
    case Edit::kToEmptyBody:
      // A dummy body for a device function, which the host compiler normally does not emit. If another declaration adds
      // `__host__`, the body is emitted, and `.error` fails the build. The endless loop avoids needing a `return`.
      return R"({ __asm__(".error \"the host code needs the body of a device function\""); for (;;) {} })";
    case Edit::kToSemicolon: return ";";
    case Edit::kToPlaceholder:
      // Keeps a dropped function's name declared. No call can match it, since its template parameter cannot be deduced.
      return "extern \"C++\" template <template <int, int, int> class> void " + spelling + "();";
    case Edit::kToEmptyVariable:
    case Edit::kToEmptyDeviceVariable: {
      const bool is_on_device = edit == Edit::kToEmptyDeviceVariable;
      const std::string type = "__kilnjit_type_of_" + spelling;
      const std::string attribute = is_on_device ? "__attribute__((device)) " : "";
      return "struct " + type + " {}; " + attribute + "constexpr " + type + " " + spelling + "{};";
    }
    default: return spelling;
  }
}

// Say whether to mark the text as a system header's, which silences warnings. Pruning a library would cause some.
bool is_quiet(const Marker& marker) { return marker.is_system || marker.is_library; }

class Writer {
 public:
  explicit Writer(const Unit& unit) : unit_(unit) {}

  void write_directive(const Directive& directive) {
    if (!is_line_start()) start_line();
    move_to(directive.marker, directive.line);
    text += directive.text;
    start_line();
  }

  void write_token(Position at, Edit edit, std::string_view before, std::string_view after) {
    const Token& token = unit_.tokens[at];
    move_to(token.marker, token.line);
    // Copy the spaces before the token, to keep its column in error messages.
    size_t begin = token.offset;
    while (begin > 0 && unit_.text[begin - 1] == ' ') --begin;
    text.append(unit_.text, begin, token.offset - begin);
    const bool follows_directly = last_end_ == token.offset;
    if (begin == token.offset && !follows_directly && !is_line_start()) text += ' ';

    const std::string_view spelling = unit_.spelling(at);
    text += before;
    if (edit == Edit::kKeep) {
      text += spelling;
    } else {
      text += replacement(edit, std::string(spelling));
    }
    text += after;
    line_ += std::ranges::count(spelling, '\n');
    last_end_ = token.offset + token.length;
  }

  std::string text;

 private:
  bool is_line_start() const { return text.empty() || text.back() == '\n'; }

  void start_line() {
    text += '\n';
    ++line_;
  }

  void move_to(uint32_t marker_index, uint32_t line) {
    const Marker& marker = unit_.markers[marker_index];
    const bool is_same_file =
        marker_ && is_quiet(*marker_) == is_quiet(marker) && marker_->quoted_file == marker.quoted_file;
    if (is_same_file && line >= line_ && line - line_ <= kMaxBlankLines) {
      while (line_ < line) start_line();
      return;
    }
    if (!is_line_start()) start_line();
    // Write a line marker. Omit the flags for entering and leaving a file, which no longer pair up after pruning.
    text += "# " + std::to_string(line) + " ";
    text += marker.quoted_file;
    text += is_quiet(marker) ? " 3\n" : "\n";
    marker_ = &marker;
    line_ = line;
  }

  const Unit& unit_;
  const Marker* marker_ = nullptr;
  uint32_t line_ = 0;
  size_t last_end_ = 0;
};

bool is_attached(const Directive& directive) {
  const auto starts_with = [&](std::string_view start) { return directive.text.starts_with(start); };
  return std::ranges::any_of(kAttachedPragmas, starts_with) && std::ranges::none_of(kDeclaringPragmas, starts_with);
}

}  // namespace

std::string write_unit(const Unit& unit, const Edits& edits, const std::vector<Range>& marked) {
  Writer writer(unit);
  // Compilers read the main file's name from the first line marker.
  if (unit.markers.size() > 1) writer.text = "# 1 " + std::string(unit.markers[1].quoted_file) + "\n";
  auto directive = unit.directives.begin();
  auto body = marked.begin();
  for (Position at = unit.all.begin; at <= unit.all.end; ++at) {
    const bool is_kept = edits[at] != Edit::kDrop;
    for (; directive != unit.directives.end() && directive->next_token == at; ++directive) {
      if (is_kept || !is_attached(*directive)) writer.write_directive(*directive);
    }
    if (!is_kept) continue;
    while (body != marked.end() && body->end <= at) ++body;
    const bool is_marked = body != marked.end() && edits[body->begin] != Edit::kToSemicolon;
    const bool begins = is_marked && at == body->begin;
    const bool ends = is_marked && (at + 1 == body->end || (begins && edits[at] == Edit::kToEmptyBody));
    writer.write_token(at, edits[at], begins ? " __kilnjit_begin" : "", ends ? "__kilnjit_end " : "");
  }
  return writer.text + "\n";
}

}  // namespace kilnjit::pruner
