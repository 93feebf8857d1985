#include "launch.h"

#include <climits>

#include "driver.h"
#include "markers.h"
#include "numbers.h"
#include "refusal.h"

namespace kilnjit {
namespace {

enum Keyword { kGrid, kBlock, kSmem, kStream, kCluster, kCooperative, kPdl, kNotLaunch };

Keyword keyword_of(PyObject* name) {
  static PyObject* const names[] = {intern("grid"),    intern("block"),       intern("smem"), intern("stream"),
                                    intern("cluster"), intern("cooperative"), intern("pdl")};
  return static_cast<Keyword>(index_of(name, names));
}

// The limits are those of every GPU that CUDA 12 supports.
constexpr long long kMaxGrid[] = {INT_MAX, 65535, 65535}, kMaxBlock[] = {1024, 1024, 64}, kMaxCluster[] = {64, 64, 64};

bool read_axis(PyObject* value, long long low, long long high, unsigned& out) {
  long long number;
  return read_integer(value, low, high, number) && (out = static_cast<unsigned>(number), true);
}

[[gnu::noinline]] bool read_axes(PyObject* values, long long low, const long long (&high)[3], unsigned (&out)[3]) {
  Py_ssize_t axis = 0;
  for (; axis < PySequence_Fast_GET_SIZE(values); ++axis)
    if (axis == 3 || !read_axis(PySequence_Fast_GET_ITEM(values, axis), low, high[axis], out[axis])) return false;
  return axis > 0;
}

inline bool read_extent(PyObject* value, long long low, const long long (&high)[3], unsigned (&out)[3]) {
  out[1] = out[2] = 1;
  if (PyTuple_Check(value) || PyList_Check(value)) return read_axes(value, low, high, out);
  return read_axis(value, low, high[0], out[0]);
}

bool read_flag(PyObject* value, bool& out) {
  long long number = 0;
  const bool valid = value == Py_None || read_integer(value, 0, 1, number);
  out = number;
  return valid;
}

[[gnu::cold]] Instance& load_instance(Plan& plan, int device) {
  const Untraced untraced;
  ContextScope context(device);
  context.enter_module_context();
  const Ref loaded =
      own(waiting_at_exit([&] { return PyObject_CallFunction(plan.load.get(), "iK", device, context.id()); }));
  Instance instance{context.id(), nullptr, {}, 0, false};
  unsigned long long function;
  auto& unit = instance.grid_unit;
  if (!PyArg_ParseTuple(loaded.get(), "K(III)", &function, &unit[0], &unit[1], &unit[2])) throw PythonError{};
  instance.function = reinterpret_cast<void*>(function);
  return plan.instances.emplace_back(instance);
}

[[gnu::cold]] void count_in_clusters(unsigned (&grid)[3], const unsigned (&cluster)[3]) {
  if (grid[0] % cluster[0] || grid[1] % cluster[1] || grid[2] % cluster[2])
    refuse("cluster",
           own(Py_BuildValue("((III)(III))", grid[0], grid[1], grid[2], cluster[0], cluster[1], cluster[2])));
  for (int axis = 0; axis < 3; ++axis) grid[axis] /= cluster[axis];
}

Instance& instance_in(Plan& plan, const ContextScope& context) {
  for (Instance& instance : plan.instances)
    if (instance.context == context.id()) return instance;
  return load_instance(plan, context.device());
}

// Other plans may share the function, so its limit is only ever raised.
[[gnu::cold]] cuda::Result allow_shared_memory(Instance& instance, unsigned bytes) {
  int limit = 0;
  if (const auto result = driver().get_attribute(&limit, cuda::kMaxDynamicSharedBytes, instance.function))
    return result;
  if (static_cast<unsigned>(limit) < bytes) {
    limit = static_cast<int>(bytes);
    if (const auto result = driver().set_attribute(instance.function, cuda::kMaxDynamicSharedBytes, limit))
      return result;
  }
  instance.shared_limit = static_cast<unsigned>(limit);
  return 0;
}

[[noreturn, gnu::cold]] void fail_launch(const Plan& plan, cuda::Result result, void* function, int device,
                                         const Launch& options) {
  const auto &grid = options.grid, &block = options.block;
  raise(own(PyObject_CallFunction(imported("kilnjit.backends.cuda.driver", "launch_failure").get(), "iOKi(III)(III)I",
                                  result, plan.signature.get(), reinterpret_cast<unsigned long long>(function), device,
                                  grid[0], grid[1], grid[2], block[0], block[1], block[2], options.shared_bytes)));
}

}  // namespace

bool Launch::take_keyword(PyObject* name, PyObject* value) {
  bool valid = true;
  long long number = 0;
  switch (keyword_of(name)) {
    case kGrid: valid = has_grid = read_extent(value, 0, kMaxGrid, grid); break;
    case kBlock:
      valid = has_block = read_extent(value, 1, kMaxBlock, block) && block[0] * block[1] * block[2] <= 1024;
      break;
    case kSmem:
      valid = value == Py_None || read_integer(value, 0, INT_MAX, number);
      shared_bytes = static_cast<unsigned>(number);
      break;
    case kStream:
      has_stream = value != Py_None && value != current_stream_marker;
      try {
        if (has_stream) stream = stream_handle(value);
      } catch (const Refusal&) {
        valid = false;
      }
      break;
    case kCluster:
      if (value != Py_None) valid = has_cluster = read_extent(value, 1, kMaxCluster, cluster);
      break;
    case kCooperative: valid = read_flag(value, cooperative); break;
    case kPdl: valid = read_flag(value, pdl); break;
    case kNotLaunch: return false;
  }
  if (!valid) refuse("launch_value", own(Py_BuildValue("(OO)", name, value)));
  return true;
}

void Launch::validate() const {
  if (!has_grid || !has_block) refuse("launch_missing", own(PyUnicode_FromString(has_grid ? "block" : "grid")));
  if (has_cluster && (grid[0] % cluster[0] || grid[1] % cluster[1] || grid[2] % cluster[2]))
    refuse("cluster",
           own(Py_BuildValue("((III)(III))", grid[0], grid[1], grid[2], cluster[0], cluster[1], cluster[2])));
}

void preload(Plan& plan, const Frame& frame) { instance_in(plan, ContextScope(frame.device)); }

void launch(Plan& plan, Frame& frame, const Launch& options) {
  const auto &grid = options.grid, &block = options.block, &cluster = options.cluster;
  if (!grid[0] || !grid[1] || !grid[2]) return;
  const ContextScope context(frame.device);
  void* stream = options.has_stream ? options.stream : current_stream(frame.frameworks, context.device());
  frame.order_arrays_before(stream);

  // No Python code may run from here to the launch: another thread could move the instance.
  Instance& instance = instance_in(plan, context);
  void* function = instance.function;
  cuda::Result result = 0;
  if (options.shared_bytes > instance.shared_limit) result = allow_shared_memory(instance, options.shared_bytes);

  cuda::LaunchAttribute attributes[3];
  unsigned count = 0;
  if (options.has_cluster) {
    attributes[count++] = {cuda::kClusterDimension, {cluster[0], cluster[1], cluster[2]}};
    if (!result && !instance.large_clusters && cluster[0] * cluster[1] * cluster[2] > 8) {
      result = driver().set_attribute(function, cuda::kNonPortableClusterSize, 1);
      instance.large_clusters = !result;
    }
  }
  if (options.cooperative) attributes[count++] = {cuda::kCooperative, {1}};
  if (options.pdl) attributes[count++] = {cuda::kProgrammaticSerialization, {1}};
  cuda::LaunchConfig config{{grid[0], grid[1], grid[2]},  {block[0], block[1], block[2]},
                            options.shared_bytes,         stream,
                            count ? attributes : nullptr, count};
  const auto& unit = instance.grid_unit;
  if ((unit[0] | unit[1] | unit[2]) != 1) count_in_clusters(config.grid, unit);
  const auto launch_kernel = driver().launch;
  if (!result) {
    // A launch blocks while the stream's queue is full, perhaps on work that another thread has to submit.
    result = frame.with_arguments(stream, [&](void** arguments) {
      PyThreadState* thread = PyEval_SaveThread();
      const cuda::Result launched = launch_kernel(&config, function, arguments, nullptr);
      take_gil(thread);
      return launched;
    });
  }
  if (result) fail_launch(plan, result, function, context.device(), options);
  frame.retain_arrays(stream);
}

}  // namespace kilnjit
