#include "python/launch.h"

#include <climits>

#include "python/markers.h"
#include "python/numbers.h"
#include "python/refusal.h"
#include "python/stream.h"

namespace kilnjit {
namespace {

enum Keyword { kGrid, kBlock, kSmem, kStream, kCluster, kCooperative, kPdl, kNotLaunch };

Keyword keyword_of(PyObject* name) {
  static PyObject* const names[] = {intern("grid"),    intern("block"),       intern("smem"), intern("stream"),
                                    intern("cluster"), intern("cooperative"), intern("pdl")};
  return static_cast<Keyword>(index_of(name, names));
}

// Each read_* function below returns false if the value is not valid.

bool read_unsigned(PyObject* value, unsigned low, unsigned high, unsigned& out) {
  long long number;
  if (!read_integer(value, low, high, number)) return false;
  out = static_cast<unsigned>(number);
  return true;
}

[[gnu::noinline]] bool read_axes(PyObject* sequence, unsigned low, const Extent& high, Extent& out) {
  // Re-read the length on each iteration, because an item's __index__ method can resize the list.
  for (Py_ssize_t axis = 0; axis < PySequence_Fast_GET_SIZE(sequence); ++axis) {
    if (axis == 3) return false;
    if (!read_unsigned(PySequence_Fast_GET_ITEM(sequence, axis), low, high[axis], out[axis])) return false;
  }
  return PySequence_Fast_GET_SIZE(sequence) > 0;
}

inline bool read_extent(PyObject* value, unsigned low, const Extent& high, Extent& out) {
  out = {1, 1, 1};
  if (PyTuple_Check(value) || PyList_Check(value)) return read_axes(value, low, high, out);
  return read_unsigned(value, low, high[0], out[0]);
}

bool read_block(PyObject* value, Extent& block) {
  if (!read_extent(value, 1, LaunchOptions::kMaxBlock, block)) return false;
  return block[0] * block[1] * block[2] <= LaunchOptions::kMaxThreads;
}

bool read_flag(PyObject* value, bool& out) {
  long long number;
  if (!read_integer(value, 0, 1, number)) return false;
  out = number == 1;
  return true;
}

bool read_stream(PyObject* value, std::optional<void*>& out) {
  if (value == current_stream_marker) return true;
  try {
    out = stream_handle(value);
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

bool read_keyword(Keyword keyword, PyObject* value, LaunchKeywords& keywords) {
  LaunchOptions& options = keywords.options;
  if (keyword == kGrid) {
    keywords.has_grid = true;
    return read_extent(value, 0, LaunchOptions::kMaxGrid, options.grid);
  }
  if (keyword == kBlock) {
    keywords.has_block = true;
    return read_block(value, options.block);
  }
  if (value == Py_None) return true;
  switch (keyword) {
    case kSmem: return read_unsigned(value, 0, INT_MAX, options.shared_bytes);
    case kStream: return read_stream(value, keywords.stream);
    case kCluster: return read_extent(value, 1, LaunchOptions::kMaxCluster, options.cluster.emplace());
    case kCooperative: return read_flag(value, options.cooperative);
    default: return read_flag(value, options.pdl);
  }
}

[[noreturn, gnu::cold]] void raise_launch_error(const PythonPlan& plan, const LaunchFailure& failure, int device,
                                                const LaunchOptions& options) {
  const Ref function = own(PyLong_FromVoidPtr(failure.function));
  const Ref grid = tuple_of(options.grid.data(), 3);
  const Ref block = tuple_of(options.block.data(), 3);
  raise(own(PyObject_CallMethod(plan.platform.get(), "launch_failure", "iOOiOOI", failure.status, plan.signature.get(),
                                function.get(), device, grid.get(), block.get(), options.shared_bytes)));
}

}  // namespace

bool LaunchKeywords::take(PyObject* name, PyObject* value) {
  const Keyword keyword = keyword_of(name);
  if (keyword == kNotLaunch) return false;
  if (!read_keyword(keyword, value, *this)) refuse_with_object("launch_value", own(PyTuple_Pack(2, name, value)));
  return true;
}

void LaunchKeywords::check() const {
  if (!has_grid) refuse_with_text("launch_missing", "grid");
  if (!has_block) refuse_with_text("launch_missing", "block");
  if (options.cluster) check_whole_clusters(options.grid, *options.cluster);
}

void launch(PythonPlan& plan, Arguments& arguments, const LaunchKeywords& keywords) {
  if (keywords.options.is_empty()) return;
  const Frame& frame = arguments.frame();
  const ContextScope context(plan.table, frame.device());
  void* stream = keywords.stream ? *keywords.stream : current_stream(plan.table, frame.frameworks(), context.device());
  arguments.order_arrays_before(stream);
  LoadedKernel& kernel = plan.kernel.in(context);
  try {
    // Release the GIL: a launch blocks while the stream's queue is full, and the queued work may need the GIL.
    const WithoutGil without_gil;
    launch(context, kernel, keywords.options, frame, stream);
  } catch (const LaunchFailure& failure) {
    raise_launch_error(plan, failure, context.device(), keywords.options);
  }
  arguments.retain_arrays(stream);
}

}  // namespace kilnjit
