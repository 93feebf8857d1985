#include "pruner/worklist.h"

#include <algorithm>

namespace kilnjit::pruner {

void Worklist::offer(const Rules& rules) {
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

bool Worklist::is_needed(Symbol wanted) const {
  const State* state = states_.find(wanted);
  return state && state->is_needed;
}

bool Worklist::need(Symbol wanted) {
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

std::optional<size_t> Worklist::take_ready() {
  if (ready_.empty()) return std::nullopt;
  const size_t item = ready_.back();
  ready_.pop_back();
  return item;
}

void Worklist::make_ready(size_t item) {
  if (!was_ready_[item]) ready_.push_back(item);
  was_ready_[item] = true;
}

}  // namespace kilnjit::pruner
