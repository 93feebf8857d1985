// kilnjit-pruner shortens preprocessed C++ by dropping the library declarations that the user's code cannot reach.
//
//   kilnjit-pruner [OPTION]... OUTPUT INPUT...
//
// The inputs are concatenated into one translation unit. The options are (see also selection.h):
//   --libraries FILE  Prune only the headers that match a pattern in FILE (one per line). See libraries.h.
//   --for PURPOSE     What the output is compiled to: host-code, device-code, kernels or named-kernels.
//   --keep NAME       Keep every declaration named NAME.
//   --globals FILE    For each name in FILE, keep its declarations in the global namespace.
//   --all-bodies      Never remove the body of a kept function.
//   --keep-all        Drop nothing.
//   --mark-kernels    Write `__kilnjit_begin` before each kernel's body, and `__kilnjit_end` after it. End with a
//                     comment if the user's files have a template of a device variable.
//   --library-names FILE
//                     Write each identifier that occurs in a library's header to FILE, one per line.
//   --support NAME    Use a *support unit*: an object file, compiled once, that defines common inline functions
//                     (support.h). Remove the bodies of the functions listed in the file NAME.functions. Print
//                     `NAME needed` if the output must be linked with that object file, and `NAME usable` if not.
//                     Ignored if the user's files set a macro listed in NAME.macros, or if a library includes a
//                     non-library header that is not listed in NAME.headers.
//   --make-support TEXT
//                     Write a support unit for the files whose paths contain TEXT, and print its functions' hashes.
//   --whole TEXT      With --make-support: if a file's path contains TEXT, include even its uncalled functions.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <span>

#include "pruner/edits.h"
#include "pruner/kernel_bodies.h"
#include "pruner/selection.h"

namespace kilnjit::pruner {
namespace {

const std::map<std::string, Purpose> kPurposes = {{"host-code", Purpose::kHostCode},
                                                  {"device-code", Purpose::kDeviceCode},
                                                  {"kernels", Purpose::kKernels},
                                                  {"named-kernels", Purpose::kNamedKernels}};

std::string read_files(std::span<const std::string> paths) {
  size_t total_size = 0;
  for (const std::string& path : paths) total_size += std::filesystem::file_size(path);
  std::string text(total_size, '\0');
  char* next = text.data();
  for (const std::string& path : paths) {
    const size_t size = std::filesystem::file_size(path);
    if (!std::ifstream(path, std::ios::binary).read(next, size)) throw std::runtime_error(path + " cannot be read");
    next += size;
  }
  return text;
}

std::vector<std::string> read_lines(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error(path + " cannot be read");
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

void write_file(const std::string& path, const std::string& text) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << text).flush()) throw std::runtime_error(path + " cannot be written");
}

Support read_support(const std::string& name) {
  Support support = {name, {}, {}, {}};
  for (const std::string& line : read_lines(name + ".functions")) support.functions.insert(std::stoull(line));
  for (const std::string& line : read_lines(name + ".macros")) support.macros.insert(line);
  for (const std::string& line : read_lines(name + ".headers")) support.headers.insert(line);
  return support;
}

std::string library_names(const Unit& unit) {
  std::vector<bool> is_listed(unit.word_count());
  std::string names;
  for (Position at = unit.all.begin; at < unit.all.end; ++at) {
    if (!unit.is_identifier(at) || !unit.is_library(at) || is_listed[unit.word(at)]) continue;
    is_listed[unit.word(at)] = true;
    names += unit.spelling(at);
    names += '\n';
  }
  return names;
}

Selection everything(const Unit& unit) {
  Selection selection;
  selection.edits.resize(unit.tokens.size(), Edit::kDrop);
  keep_range(selection.edits, unit.all);
  return selection;
}

void run(const std::vector<std::string>& arguments) {
  Options options;
  Libraries libraries;
  bool keeps_all = false;
  bool marks_kernels = false;
  std::string names_file;
  size_t next = 0;
  while (arguments.at(next).starts_with("--")) {
    const std::string& option = arguments[next++];
    if (option == "--libraries") {
      for (const std::string& pattern : read_lines(arguments.at(next++))) libraries.push_back(pattern);
    } else if (option == "--for") {
      options.purpose = kPurposes.at(arguments.at(next++));
    } else if (option == "--keep") {
      options.kept_names.insert(arguments.at(next++));
    } else if (option == "--globals") {
      for (const std::string& name : read_lines(arguments.at(next++))) options.global_names.insert(name);
    } else if (option == "--all-bodies") {
      options.keeps_all_bodies = true;
    } else if (option == "--keep-all") {
      keeps_all = true;
    } else if (option == "--mark-kernels") {
      marks_kernels = true;
    } else if (option == "--library-names") {
      names_file = arguments.at(next++);
    } else if (option == "--support") {
      options.supports.push_back(read_support(arguments.at(next++)));
    } else if (option == "--make-support") {
      options.supported_files.insert(arguments.at(next++));
    } else if (option == "--whole") {
      options.whole_files.insert(arguments.at(next++));
    } else {
      throw std::runtime_error("unknown option " + option);
    }
  }
  const std::string& output = arguments[next];
  const auto inputs = std::span(arguments).subspan(next + 1);
  if (inputs.empty()) throw std::runtime_error("no input file was given");

  Unit unit(read_files(inputs), libraries);
  const Selection selection = keeps_all ? everything(unit) : select(unit, options);
  std::string text = write_unit(unit, selection.edits, marks_kernels ? kernel_bodies(unit) : std::vector<Range>());
  if (marks_kernels && has_device_variable_template(unit)) text += "// kilnjit: a device variable is a template\n";
  write_file(output, text);
  if (!names_file.empty()) write_file(names_file, library_names(unit));
  for (const auto& [name, is_needed] : selection.usable_support)
    std::cout << name << (is_needed ? " needed\n" : " usable\n");
  for (const Fingerprint function : selection.supported_functions) std::cout << function << "\n";
}

}  // namespace
}  // namespace kilnjit::pruner

int main(int count, char** arguments) {
  try {
    kilnjit::pruner::run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << "kilnjit-pruner: " << error.what() << "\n";
    return 1;
  }
}
