// Says which headers belong to the libraries that may be pruned. Every other file counts as the user's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kilnjit::pruner {

class Libraries {
 public:
  // `include/c10/` matches all that is below that folder. `include/cuda*` matches the files directly in `include` whose
  // names start with `cuda`. Any other pattern matches one file.
  void add(std::string pattern) { patterns_.push_back(std::move(pattern)); }
  bool contains(std::string_view path) const;

 private:
  std::vector<std::string> patterns_;
};

}  // namespace kilnjit::pruner
