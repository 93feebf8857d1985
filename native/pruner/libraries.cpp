#include "pruner/libraries.h"

#include <algorithm>
#include <filesystem>

namespace kilnjit::pruner {
namespace {

bool matches(std::string_view pattern, std::string_view path) {
  if (pattern.ends_with('/')) return path.starts_with(pattern);
  if (!pattern.ends_with('*')) return path == pattern;
  pattern.remove_suffix(1);
  return path.starts_with(pattern) && path.find('/', pattern.size()) == std::string_view::npos;
}

}  // namespace

bool Libraries::contains(std::string_view path) const {
  std::string normal(path);
  const bool has_detour = path.find("./") != std::string_view::npos || path.find("//") != std::string_view::npos;
  if (has_detour) normal = std::filesystem::path(path).lexically_normal().string();
  return std::ranges::any_of(patterns_, [&](const std::string& pattern) { return matches(pattern, normal); });
}

}  // namespace kilnjit::pruner
