#include "python/callback_errors.h"
#include "python/module_parts.h"

namespace kilnjit {
namespace {

// The GIL protects the next two variables. They are leaked, since threads may still be in a call as the process exits.
auto& host_calls = *new RunningCalls<Ref>;
// For each thread, the last exception from a Python callback that could not be assigned to a running call. Calls are
// listed in `host_calls` only once the process has created a callback. A call that began earlier takes its exception
// from here instead. Later calls never read this list, so they cannot raise a stale exception.
auto& unclaimed = *new std::vector<std::pair<pthread_t, Ref>>;

// The calls that may have run a failed callback, as pointers to their `failure` members.
struct Suspects {
  bool empty() const { return of_host.empty() && of_xla.empty(); }

  std::vector<Ref*> of_host;
  std::vector<std::string*> of_xla;
};

template <class Failure>
auto* innermost(RunningCalls<Failure>& running, pthread_t thread) {
  typename RunningCalls<Failure>::Call* found = nullptr;
  for (auto& call : running.calls) {
    if (call.thread == thread && (!found || call.place < found->place)) found = &call;
  }
  return found;
}

Suspects innermost_call_of(pthread_t thread) {
  auto* host = innermost(host_calls, thread);
  auto* xla = innermost(running_xla_calls, thread);
  if (host && (!xla || host->place < xla->place)) return {{&host->failure}, {}};
  if (xla) return {{}, {&xla->failure}};
  return {};
}

// Finds the calls that may be running this callback. `passing_thread` is the thread that passed the callback to C++.
// Pass 0 if Python code on the current thread is waiting for the callback. Lock running_xla_calls.mutex first.
Suspects find_suspects(pthread_t passing_thread) {
  Suspects suspects = innermost_call_of(pthread_self());
  if (!suspects.empty() || !passing_thread) return suspects;
  suspects = innermost_call_of(passing_thread);
  if (!suspects.empty()) return suspects;
  // This C++ worker thread could belong to any running call. Fail every call, so that none returns a wrong result.
  for (auto& call : host_calls.calls) suspects.of_host.push_back(&call.failure);
  for (auto& call : running_xla_calls.calls) suspects.of_xla.push_back(&call.failure);
  return suspects;
}

bool has_failed(const Suspects& suspects) {
  return !suspects.empty() && std::ranges::all_of(suspects.of_host, [](Ref* error) { return bool(*error); }) &&
         std::ranges::none_of(suspects.of_xla, &std::string::empty);
}

PyObject* has_caller_failed(PyObject*, PyObject* passing_thread) {
  return guarded([&] {
    const auto thread = static_cast<pthread_t>(PyLong_AsUnsignedLongMask(passing_thread));
    const std::lock_guard lock(running_xla_calls.mutex);
    return PyBool_FromLong(has_failed(find_suspects(thread)));
  });
}

void keep_unclaimed(pthread_t thread, PyObject* error) {
  const auto earlier = std::ranges::find(unclaimed, thread, &std::pair<pthread_t, Ref>::first);
  if (earlier == unclaimed.end()) {
    unclaimed.emplace_back(thread, Ref::borrow(error));
  } else {
    std::exchange(earlier->second, Ref::borrow(error));
  }
}

PyObject* fail_caller(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    unsigned long passing_thread;
    PyObject* error;
    const char* message;
    if (!PyArg_ParseTuple(args, "kOs", &passing_thread, &error, &message)) return nullptr;
    {
      const std::lock_guard lock(running_xla_calls.mutex);
      const Suspects suspects = find_suspects(passing_thread);
      for (Ref* failure : suspects.of_host) {
        if (!*failure) *failure = Ref::borrow(error);
      }
      for (std::string* failure : suspects.of_xla) {
        if (failure->empty()) *failure = message;
      }
      if (!suspects.empty()) Py_RETURN_TRUE;
    }
    keep_unclaimed(passing_thread ? passing_thread : pthread_self(), error);
    Py_RETURN_FALSE;
  });
}

// After a fork, the child has only the thread that forked.
void forget_other_threads() {
  const auto is_foreign = [](const auto& call) { return call.thread != pthread_self(); };
  for (auto& call : host_calls.calls) {
    if (is_foreign(call)) call.failure.release();  // Leak: the child may not be ready to run a destructor.
  }
  std::erase_if(host_calls.calls, is_foreign);
  std::erase_if(running_xla_calls.calls, is_foreign);
  running_xla_calls.mutex.unlock();
}

PyObject* record_calls(PyObject*, PyObject*) {
  if (!has_callbacks.exchange(true)) {
    pthread_atfork([] { running_xla_calls.mutex.lock(); }, [] { running_xla_calls.mutex.unlock(); },
                   forget_other_threads);
  }
  Py_RETURN_NONE;
}

}  // namespace

void begin_host_call(const void* place) { host_calls.begin(place); }

void end_host_call(const void* place) {
  if (const Ref error = host_calls.end(place)) raise(error);
}

[[gnu::cold]] void end_unrecorded_host_call() {
  const auto found = std::ranges::find(unclaimed, pthread_self(), &std::pair<pthread_t, Ref>::first);
  if (found == unclaimed.end()) return;
  const Ref error = std::move(found->second);
  unclaimed.erase(found);
  raise(error);
}

PyMethodDef callback_errors_functions[] = {
    {"record_calls", record_calls, METH_NOARGS, "Record which host functions are running, from now on."},
    {"has_caller_failed", has_caller_failed, METH_O, "Say whether the call that runs this callback has failed."},
    {"fail_caller", fail_caller, METH_VARARGS, "Fail the call that runs this callback. Return False if there is none."},
    {},
};

}  // namespace kilnjit
