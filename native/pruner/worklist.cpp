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
      for (const Symbol wanted : condition) waiting_[wanted].push_back(conditions_.size());
      conditions_.push_back({rules_.size()});
      ++pending.unmet_conditions;
    }
    rules_.push_back(pending);
    if (pending.unmet_conditions == 0) make_ready(item);
  }
}

void Worklist::need(Symbol wanted) {
  const bool is_new = needed_.insert(wanted).second;
  if (!is_new) return;
  const auto waiting = waiting_.find(wanted);
  if (waiting == waiting_.end()) return;
  for (const size_t index : waiting->second) {
    PendingCondition& condition = conditions_[index];
    if (condition.is_met) continue;
    condition.is_met = true;
    PendingRule& rule = rules_[condition.rule];
    --rule.unmet_conditions;
    if (rule.unmet_conditions == 0) make_ready(rule.item);
  }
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
