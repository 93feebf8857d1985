#include "python/retention.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "core/driver.h"
#include "python/stream.h"

namespace kilnjit {
namespace {

struct HeldForStream {
  Ref objects;
  void* event;
};

struct HeldForGraph {
  Ref objects;
  std::atomic<bool> graph_is_gone{false};  // A thread of the driver sets it, without the GIL.
};

// These are never destroyed, since threads may still launch while the process exits.
auto& for_streams = *new std::deque<HeldForStream>;
auto& for_graphs = *new std::vector<std::unique_ptr<HeldForGraph>>;
pid_t owner = 0;  // A forked child cannot use its parent's events.

// Without this, asking about an event or freeing an array would end the capture of a graph in this thread.
class AllowedDuringCapture {
 public:
  AllowedDuringCapture() { driver().exchange_capture_mode(&mode_); }
  AllowedDuringCapture(const AllowedDuringCapture&) = delete;
  ~AllowedDuringCapture() { driver().exchange_capture_mode(&mode_); }

 private:
  int mode_ = cuda::kCaptureRelaxed;
};

// Dropping an object may run any Python code, so that happens only once the lists are in order again.
[[gnu::cold]] void release(bool past_unfinished_work) {
  const AllowedDuringCapture allowed;
  std::vector<Ref> finished;
  for (auto held = for_streams.begin(); held != for_streams.end();) {
    if (driver().query_event(held->event) != cuda::kNotReady) {
      driver().destroy_event(held->event);
      finished.push_back(std::move(held->objects));
      held = for_streams.erase(held);
    } else if (past_unfinished_work) {
      ++held;
    } else {
      break;
    }
  }
  if (!past_unfinished_work) return;
  for (auto& held : for_graphs)
    if (held->graph_is_gone) finished.push_back(std::move(held->objects));
  std::erase_if(for_graphs, [](const auto& held) { return !held->objects; });
}

// A program that has stopped launching gets its memory back when the garbage collector next runs.
PyObject* on_collection(PyObject*, PyObject*) {
  return guarded([] {
    const bool holds_any = !for_streams.empty() || !for_graphs.empty();
    if (holds_any && getpid() == owner) release(true);
    Py_RETURN_NONE;
  });
}

[[gnu::cold]] void watch_collections() {
  static PyMethodDef definition = {"release_finished_arrays", on_collection, METH_VARARGS, nullptr};
  owner = getpid();
  const Ref callback = own(PyCFunction_New(&definition, nullptr));
  if (PyList_Append(imported("gc", "callbacks").get(), callback.get()) < 0) throw PythonError{};
}

void retain_for_graph(Ref objects, void* graph) {
  HeldForGraph* held = for_graphs.emplace_back(std::make_unique<HeldForGraph>()).get();
  held->objects = std::move(objects);
  const auto on_destruction = [](void* data) { static_cast<HeldForGraph*>(data)->graph_is_gone = true; };
  void* user_object;
  // If either call fails, the objects are held for good.
  if (driver().create_user_object(&user_object, held, on_destruction, 1, cuda::kNoDestructorSync) == 0)
    driver().graph_retain_user_object(graph, user_object, 1, cuda::kMoveUserObject);
}

// An event must be of its stream's context, which may be a green one. Null if there can be none.
void* recorded_event(void* stream) {
  void *context, *event = nullptr;
  if (driver().stream_context(stream, &context) || driver().push_context(context)) return nullptr;
  if (driver().create_event(&event, cuda::kEventDisableTiming) == 0 && driver().record_event(event, stream) != 0)
    driver().destroy_event(std::exchange(event, nullptr));
  driver().pop_context(&context);
  return event;
}

}  // namespace

void retain_until_done(Ref objects, void* stream) {
  if (!owner) watch_collections();
  if (void* graph = graph_being_captured(stream)) return retain_for_graph(std::move(objects), graph);
  if (void* event = recorded_event(stream))
    for_streams.push_back({std::move(objects), event});
  else
    wait_for_stream(stream);
}

void release_finished() {
  if (!for_streams.empty()) [[unlikely]]
    release(false);
}

}  // namespace kilnjit
