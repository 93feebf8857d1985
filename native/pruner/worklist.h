// Tracks which symbols are needed, and which of the offered items have had one of their rules met.
#pragma once

#include <optional>

#include "pruner/rules.h"

namespace kilnjit::pruner {

class Worklist {
 public:
  // Add an item, which becomes ready once any of its rules is met. Items are numbered from zero as they are offered.
  void offer(const Rules& rules);
  void need(Symbol wanted);
  bool is_needed(Symbol wanted) const { return needed_.contains(wanted); }
  // Return the number of an item that has become ready. No item is returned twice.
  std::optional<size_t> take_ready();

 private:
  struct PendingRule {
    size_t item;
    size_t unmet_conditions;
  };
  struct PendingCondition {
    size_t rule;
    bool is_met = false;
  };

  void make_ready(size_t item);

  std::vector<bool> was_ready_;
  std::vector<size_t> ready_;
  std::vector<PendingRule> rules_;
  std::vector<PendingCondition> conditions_;
  std::unordered_map<Symbol, std::vector<size_t>> waiting_;  // This lists the conditions that each symbol would meet.
  std::unordered_set<Symbol> needed_;
};

}  // namespace kilnjit::pruner
