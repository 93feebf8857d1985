// Records the host functions that are running, so that a callback's failure can be given to the call that has run it.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace kilnjit {

// No call is recorded until the process has made its first callback.
inline std::atomic<bool> has_callbacks{false};

template <class Failure>
struct RunningCalls {
  struct Call {
    pthread_t thread;
    const void* place;  // An address in the call's stack frame. Of a thread's calls, the innermost has the lowest.
    Failure failure;
  };

  void begin(const void* place) { calls.push_back({pthread_self(), place, {}}); }

  Failure end(const void* place) {
    const auto call = std::ranges::find(calls, place, &Call::place);
    Failure failure = std::move(call->failure);
    calls.erase(call);
    return failure;
  }

  std::vector<Call> calls;
};

// XLA makes its calls without the GIL. A failure is a message, which is empty if there is none.
struct RunningXlaCalls : RunningCalls<std::string> {
  std::mutex mutex;
};

// It is never destroyed, since XLA may still run while the process exits.
inline auto& running_xla_calls = *new RunningXlaCalls;

// Records a call of XLA's for a scope.
class XlaCallRecord {
 public:
  XlaCallRecord() : is_recorded_(has_callbacks.load(std::memory_order_relaxed)) {
    if (!is_recorded_) return;
    const std::lock_guard lock(running_xla_calls.mutex);
    running_xla_calls.begin(this);
  }
  XlaCallRecord(const XlaCallRecord&) = delete;
  ~XlaCallRecord() { end(); }

  // Returns the message of a callback that has failed meanwhile, or an empty string.
  std::string end() {
    if (!std::exchange(is_recorded_, false)) return {};
    const std::lock_guard lock(running_xla_calls.mutex);
    return running_xla_calls.end(this);
  }

 private:
  bool is_recorded_;
};

}  // namespace kilnjit
