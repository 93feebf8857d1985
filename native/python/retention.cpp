#include "python/retention.h"

#include <unistd.h>

#include <deque>
#include <vector>

#include "python/stream.h"

namespace kilnjit {
namespace {

struct Held {
  Ref objects;
  const DeviceTable* table;
  void* fence;
};

// Leaked on purpose, since threads may still launch kernels while the process exits.
auto& for_streams = *new std::deque<Held>;
auto& for_graphs = *new std::deque<Held>;
pid_t owner_process = 0;  // The process that created the fences. A forked child cannot use them.

// Which fences to poll. A launch polls until it finds an unfinished fence. A garbage collection polls every fence.
enum class Check { oldest, all };

// Releasing an object may run arbitrary Python code, so `finished` delays the releases until the loop has ended.
void drop_finished(std::deque<Held>& list, const DeviceTable& table, Check which) {
  std::vector<Ref> finished;
  for (auto held = list.begin(); held != list.end();) {
    if (held->table == &table && table.has_passed(held->fence)) {
      finished.push_back(std::move(held->objects));
      held = list.erase(held);
    } else if (which == Check::all) {
      ++held;
    } else {
      break;
    }
  }
}

// Releases the objects whose work has finished, but only for the oldest item's platform (CUDA or Ascend). A later call
// handles any other platform.
[[gnu::cold]] void release(std::deque<Held>& list, Check which) {
  if (list.empty()) return;
  const DeviceTable& table = *list.front().table;
  auto work = [&] { drop_finished(list, table, which); };
  table.beside_recording([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work);
}

// A gc callback. Otherwise only a launch releases arrays, so a program that stopped launching would never free them.
PyObject* on_collection(PyObject*, PyObject*) {
  return guarded([] {
    const bool holds_any = !for_streams.empty() || !for_graphs.empty();
    if (holds_any && getpid() == owner_process) {
      release(for_streams, Check::all);
      release(for_graphs, Check::all);
    }
    Py_RETURN_NONE;
  });
}

[[gnu::cold]] void watch_collections() {
  static PyMethodDef definition = {"release_finished_arrays", on_collection, METH_VARARGS, nullptr};
  owner_process = getpid();
  const Ref callback = own(PyCFunction_New(&definition, nullptr));
  append(imported(modules::kGc, "callbacks").get(), callback.get());
}

}  // namespace

void retain_until_done(const DeviceTable& table, Ref objects, void* stream) {
  if (!owner_process) watch_collections();
  const Fence fence = table.new_fence(stream);
  if (!fence.handle) return wait_for_stream(table, stream);
  std::deque<Held>& list = fence.is_for_graph ? for_graphs : for_streams;
  list.push_back({std::move(objects), &table, fence.handle});
}

void release_finished() {
  if (!for_streams.empty()) [[unlikely]]
    release(for_streams, Check::oldest);
}

}  // namespace kilnjit
