// Says which headers belong to libraries, whose unused declarations may be dropped. Every other file is the user's.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

namespace kilnjit::pruner {

// A list of path patterns. `include/c10/` matches every file below that folder. `include/cuda*` matches the files
// directly in `include` whose names start with `cuda`. Any other pattern is an exact path.
using Libraries = std::vector<std::string>;

inline bool matches_pattern(std::string_view pattern, std::string_view path) {
  if (pattern.ends_with('/')) return path.starts_with(pattern);
  if (!pattern.ends_with('*')) return path == pattern;
  pattern.remove_suffix(1);
  return path.starts_with(pattern) && path.find('/', pattern.size()) == std::string_view::npos;
}

inline bool is_in_library(const Libraries& libraries, std::string_view path) {
  std::string normal(path);
  const bool has_detour = path.find("./") != std::string_view::npos || path.find("//") != std::string_view::npos;
  if (has_detour) normal = std::filesystem::path(path).lexically_normal().string();
  return std::ranges::any_of(libraries, [&](const std::string& pattern) { return matches_pattern(pattern, normal); });
}

}  // namespace kilnjit::pruner
