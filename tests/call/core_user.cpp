// Uses the native core as a framework's dispatcher would: from several threads, and with no Python in sight.
#include <atomic>
#include <cstring>
#include <thread>
#include <vector>

#include "core/cuda/table.h"
#include "core/errors.h"
#include "core/host_function.h"
#include "core/kernel.h"
#include "core/numbers.h"

using namespace kilnjit;

namespace {

// The parameters are (float* x, int n).
Plan make_plan(EntryKind kind, Thunk thunk) {
  const Parameter x{.kind = Kind::pointer, .accepted_dtypes = bit(Dtype::float32), .size = 8, .align = 4};
  const Parameter n{.kind = Kind::integer, .dtype = Dtype::int32, .size = 4, .align = 4};
  return Plan(cuda::table, kind, Parameter{}, {x, n}, {}, thunk);
}

void pack(Frame& frame, void* data, int device_type, uint8_t type_code, int64_t count) {
  const dlpack::Tensor tensor{data, device_type, 0, 1, type_code, 32, 1, &count, nullptr, 0};
  frame.pack_pointer(0, Array::from_dlpack(tensor, Framework::jax), false);
  try_store_integer(Dtype::int32, count, frame.packed(1));
}

void fill_with_sevens(void** arguments, void*) {
  for (int i = 0; i < fetch<int>(arguments[1]); ++i) fetch<float*>(arguments[0])[i] = 7;
}

}  // namespace

// Returns "done", or the reason for the refusal.
const char* fill(void* data, int count, bool as_integers) {
  const Plan plan = make_plan(EntryKind::plain, fill_with_sevens);
  Frame frame(plan);
  try {
    pack(frame, data, dlpack::kCpu, as_integers ? dlpack::kInt : dlpack::kFloat, count);
  } catch (const Refusal& refusal) {
    return refusal.reason;
  }
  frame.with_arguments(nullptr, [&](void** arguments) { call_host_function(plan.thunk, arguments, nullptr); });
  return "done";
}

// `function` is a kernel's handle. Each thread launches it once, with its own number as n. Returns the number of loads.
int launch_from_threads(uint64_t function, void* data, int thread_count) {
  const Plan plan = make_plan(EntryKind::kernel, nullptr);
  std::atomic<int> loads = 0;
  Kernel kernel([&](int, unsigned long long) {
    ++loads;
    return LoadedKernel{reinterpret_cast<void*>(function), {1, 1, 1}};
  });
  const auto launch = [&](int number) {
    Frame frame(plan);
    pack(frame, data, dlpack::kCuda, dlpack::kFloat, number);
    const ContextScope context(cuda::table, frame.device());
    kilnjit::launch(context, kernel.in(context), {.grid = {2, 1, 1}, .block = {32, 1, 1}}, frame, nullptr);
  };
  launch(1);
  std::vector<std::jthread> threads;
  for (int number = 2; number <= thread_count; ++number) threads.emplace_back(launch, number);
  threads.clear();
  return loads;
}
