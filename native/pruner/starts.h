// Sorts a unit's declarations by when a search has to look at them.
//
// Most have names that no kept code mentions, and working out their rules would take most of the time.
#pragma once

#include "pruner/treatment.h"

namespace kilnjit::pruner {

class Starts {
 public:
  Starts(const Unit& unit, const Outline& outline, const Treatments& treatments);

  // Return the declarations that can be kept only once this name is mentioned.
  std::span<const Entry* const> offered_with(Word name) const;

  std::vector<const Entry*> roots;
  std::vector<const Entry*> always_offered;  // These can be kept without being named.
  std::vector<const Entry*> users_others;    // These are the user's declarations that are no roots.

 private:
  std::vector<std::vector<const Entry*>> by_name_;
};

}  // namespace kilnjit::pruner
