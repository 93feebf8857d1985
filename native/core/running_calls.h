// Tracks running host functions. If one invokes a Python callback that fails, that function's call reports the failure.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace kilnjit {

// Set when the process creates its first callback. Until then, no call is recorded.
inline std::atomic<bool> has_callbacks{false};

template <class Failure>
struct RunningCalls {
  struct Call {
    pthread_t thread;
    const void* place;  // An address in the call's stack frame. A thread's innermost call has the lowest address.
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

// XLA's calls run without the GIL, so their list needs a mutex. Each Failure is an error message, or empty on success.
struct RunningXlaCalls : RunningCalls<std::string> {
  std::mutex mutex;
};

// Never destroyed, since XLA may still run while the process exits.
inline auto& running_xla_calls = *new RunningXlaCalls;

class XlaCallRecord {
 public:
  XlaCallRecord() : is_recorded_(has_callbacks.load(std::memory_order_relaxed)) {
    if (!is_recorded_) return;
    const std::lock_guard lock(running_xla_calls.mutex);
    running_xla_calls.begin(this);
  }
  XlaCallRecord(const XlaCallRecord&) = delete;
  ~XlaCallRecord() { end(); }

  // Returns the message of a callback that failed during the call, or an empty string.
  std::string end() {
    if (!std::exchange(is_recorded_, false)) return {};
    const std::lock_guard lock(running_xla_calls.mutex);
    return running_xla_calls.end(this);
  }

 private:
  bool is_recorded_;
};

}  // namespace kilnjit
