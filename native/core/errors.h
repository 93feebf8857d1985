// Declares the exceptions that the core throws. They carry only data, from which the catcher builds the message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kilnjit {

// Thrown to reject an invalid argument or launch option (such as `grid=`), before the user's code has run.
struct Refusal {
  explicit Refusal(const char* why) : reason(why) {}
  virtual ~Refusal() = default;

  // The key of a message in kilnjit/_call/refusals.py.
  const char* reason;
  // The parameter's position, or negative if the refusal is about the whole call.
  int index = -1;
  // Details for the message. Depending on the reason, `numbers` is set, or `text`, or neither.
  std::vector<int64_t> numbers;
  const char* text = nullptr;
};

[[noreturn, gnu::cold]] inline void refuse(const char* reason, std::initializer_list<int64_t> numbers = {}) {
  Refusal refusal(reason);
  refusal.numbers = numbers;
  throw refusal;
}

[[noreturn, gnu::cold]] inline void refuse_with_text(const char* reason, const char* text) {
  Refusal refusal(reason);
  refusal.text = text;
  throw refusal;
}

[[noreturn, gnu::cold]] inline void refuse_argument(const char* reason, size_t index) {
  Refusal refusal(reason);
  refusal.index = static_cast<int>(index);
  throw refusal;
}

}  // namespace kilnjit
