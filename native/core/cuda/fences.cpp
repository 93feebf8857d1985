#include "core/cuda/fences.h"

#include <algorithm>
#include <vector>

#include "core/cuda/driver.h"

namespace kilnjit::cuda {
namespace {

struct FenceState {
  void* event = nullptr;                   // Null if the fence waits for a graph to be destroyed.
  unsigned long long context_id = 0;       // The context that owns the event.
  std::atomic<bool> graph_is_gone{false};  // Set by one of the driver's threads.
};

constexpr size_t kMaxSpareFences = 64;
// Completed fences, kept for reuse. Leaked, since threads may still launch kernels while the process exits.
auto& spare_fences = *new std::vector<FenceState*>;

void* graph_being_recorded(void* stream) {
  int status = kCaptureNone;
  void* graph = nullptr;
  if (stream) driver().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  return status == kCaptureNone ? nullptr : graph;
}

FenceState* new_graph_fence(void* graph) {
  auto* fence = new FenceState;
  const auto on_destruction = [](void* data) { static_cast<FenceState*>(data)->graph_is_gone = true; };
  void* user_object;
  // If either call fails, the fence never completes.
  if (driver().create_user_object(&user_object, fence, on_destruction, 1, kNoDestructorSync) == 0) {
    driver().graph_retain_user_object(graph, user_object, 1, kMoveUserObject);
  }
  return fence;
}

// Returns a spare or new fence whose event belongs to `context`, or null if the event cannot be created.
FenceState* take_fence(void* context, unsigned long long context_id) {
  const auto spare = std::ranges::find(spare_fences, context_id, &FenceState::context_id);
  if (spare != spare_fences.end()) {
    FenceState* fence = *spare;
    spare_fences.erase(spare);
    return fence;
  }
  if (driver().push_context(context) != 0) return nullptr;
  void* event;
  const Result result = driver().create_event(&event, kEventDisableTiming);
  leave_context();
  return result == 0 ? new FenceState{event, context_id} : nullptr;
}

void destroy(FenceState* fence) {
  if (fence->event) driver().destroy_event(fence->event);
  delete fence;
}

}  // namespace

Fence new_fence(void* stream) {
  if (void* graph = graph_being_recorded(stream)) return {new_graph_fence(graph), true};
  // An event must belong to its stream's context, which may be a green context.
  void* context;
  unsigned long long context_id;
  if (driver().stream_context(stream, &context) != 0 || driver().context_id(context, &context_id) != 0) return {};
  FenceState* fence = take_fence(context, context_id);
  if (!fence || driver().record_event(fence->event, stream) == 0) return {fence};
  destroy(fence);
  return {};
}

bool has_passed(void* handle) {
  auto* fence = static_cast<FenceState*>(handle);
  const bool is_done = fence->event ? driver().query_event(fence->event) != kNotReady : fence->graph_is_gone.load();
  if (!is_done) return false;
  if (fence->event && spare_fences.size() < kMaxSpareFences) {
    spare_fences.push_back(fence);
  } else {
    destroy(fence);
  }
  return true;
}

bool is_recording(void* stream) { return graph_being_recorded(stream) != nullptr; }

// Runs `work` in relaxed capture mode. In other modes, querying an event or freeing an array aborts a graph capture.
void beside_recording(void (*work)(void*), void* data) {
  struct Relaxed {
    Relaxed() { driver().exchange_capture_mode(&mode); }
    ~Relaxed() { driver().exchange_capture_mode(&mode); }
    int mode = kCaptureRelaxed;
  } relaxed;
  work(data);
}

}  // namespace kilnjit::cuda
