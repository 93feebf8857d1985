// Runs the search. The caller *offers* declarations with their rules, marks symbols as needed, and takes back each
// declaration once one of its rules is met.
#pragma once

#include <optional>

#include "pruner/rules.h"

namespace kilnjit::pruner {

class Worklist {
 public:
  // Add an item, which becomes ready once any of its rules is met. Items are numbered from zero as they are offered.
  void offer(const Rules& rules);
  // Say whether the symbol was not needed before.
  bool need(Symbol wanted);
  bool is_needed(Symbol wanted) const;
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

  // The Waiters of a symbol form a linked list. Index zero ends it.
  struct Waiter {
    uint32_t condition;
    uint32_t next;
  };
  struct State {
    uint32_t first_waiter = 0;
    bool is_needed = false;
  };

  void make_ready(size_t item);

  std::vector<bool> was_ready_;
  std::vector<size_t> ready_;
  std::vector<PendingRule> rules_;
  std::vector<PendingCondition> conditions_;
  std::vector<Waiter> waiters_ = {{}};
  SymbolMap<State> states_;
};

}  // namespace kilnjit::pruner
