#include "python/call.h"

#include "python/host_call.h"

namespace kilnjit {

void Call::prepare(PyObject* const* args, size_t count, PyObject* keyword_names) {
  const bool is_kernel = plan.target == Target::kernel;
  arguments.take_positional(args, count);
  for (size_t i = 0; i < keyword_count(keyword_names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keyword_names, i);
    PyObject* value = args[count + i];
    const bool is_launch_keyword = is_kernel && keywords.take(name, value);
    if (!is_launch_keyword) arguments.take_keyword(name, value);
  }
  arguments.pack();
  if (!is_kernel) return;
  keywords.check();
  if (arguments.frame().any_needs(Frame::kHostMemory)) arguments.frame().map_host_memory();
  if (keywords.stream) arguments.note_named_stream(*keywords.stream);
}

PyObject* Call::run() {
  if (plan.target != Target::kernel) return call_host(plan, arguments);
  launch(plan, arguments, keywords);
  Py_RETURN_NONE;
}

}  // namespace kilnjit
