// Tracks which declarations must be kept. The caller *offers* each declaration as an item with rules (rules.h), and
// marks the symbols that kept code uses as *needed*. take_ready() returns an item once those symbols satisfy a rule.
#pragma once

#include <optional>

#include "pruner/rules.h"

namespace kilnjit::pruner {

class Worklist {
 public:
  // Add an item, which becomes ready once any of its rules is met. Items are numbered from zero as they are offered.
  void offer(const Rules& rules) {
    const size_t item = was_ready_.size();
    was_ready_.push_back(false);
    for (const Rule& rule : rules) {
      PendingRule pending = {item, 0};
      for (const Condition& condition : rule) {
        if (std::ranges::any_of(condition, [&](Symbol wanted) { return is_needed(wanted); })) continue;
        for (const Symbol wanted : condition) {
          State& state = states_[wanted];
          waiters_.push_back({uint32_t(conditions_.size()), state.first_waiter});
          state.first_waiter = waiters_.size() - 1;
        }
        conditions_.push_back({rules_.size()});
        ++pending.unmet_conditions;
      }
      rules_.push_back(pending);
      if (pending.unmet_conditions == 0) make_ready(item);
    }
  }

  // Return false if the symbol was already marked as needed.
  bool need(Symbol wanted) {
    State& state = states_[wanted];
    if (std::exchange(state.is_needed, true)) return false;
    for (uint32_t waiter = state.first_waiter; waiter != 0; waiter = waiters_[waiter].next) {
      PendingCondition& condition = conditions_[waiters_[waiter].condition];
      if (condition.is_met) continue;
      condition.is_met = true;
      PendingRule& rule = rules_[condition.rule];
      --rule.unmet_conditions;
      if (rule.unmet_conditions == 0) make_ready(rule.item);
    }
    return true;
  }

  bool is_needed(Symbol wanted) const {
    const State* state = states_.find(wanted);
    return state && state->is_needed;
  }

  // Return the number of an item that has become ready. No item is returned twice.
  std::optional<size_t> take_ready() {
    if (ready_.empty()) return std::nullopt;
    const size_t item = ready_.back();
    ready_.pop_back();
    return item;
  }

 private:
  struct PendingRule {
    size_t item;
    size_t unmet_conditions;
  };
  struct PendingCondition {
    size_t rule;
    bool is_met = false;
  };

  // The Waiters of a symbol form a linked list. Index zero marks the end of the list.
  struct Waiter {
    uint32_t condition;
    uint32_t next;
  };
  struct State {
    uint32_t first_waiter = 0;
    bool is_needed = false;
  };

  void make_ready(size_t item) {
    if (!was_ready_[item]) ready_.push_back(item);
    was_ready_[item] = true;
  }

  std::vector<bool> was_ready_;
  std::vector<size_t> ready_;
  std::vector<PendingRule> rules_;
  std::vector<PendingCondition> conditions_;
  std::vector<Waiter> waiters_ = {{}};
  SymbolMap<State> states_;
};

}  // namespace kilnjit::pruner
