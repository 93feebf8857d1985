#include "python/call.h"

#include "python/host_call.h"

namespace kilnjit {

void Call::prepare(PyObject* const* args, size_t count, PyObject* keyword_names) {
  const bool is_kernel = plan.is_kernel();
  arguments.take_positional(args, count);
  for (size_t i = 0; i < keyword_count(keyword_names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keyword_names, i);
    PyObject* value = args[count + i];
    const bool is_launch_keyword = is_kernel && keywords.take(name, value);
    if (!is_launch_keyword) arguments.take_keyword(name, value);
  }
  try {
    arguments.pack();
  } catch (const Refusal& refusal) {
    try_to_refine(refusal);
    throw;
  }
  if (!is_kernel) return;
  keywords.check();
  if (arguments.frame().any_needs(Frame::kHostMemory)) arguments.frame().map_host_memory();
  if (arguments.frame().any_needs(Frame::kDeviceCopy)) arguments.copy_structs_to_device();
  if (keywords.stream) arguments.note_named_stream(*keywords.stream);
}

[[gnu::cold]] void Call::try_to_refine(const Refusal& refusal) {
  PyObject* value = arguments.value(refusal.index);
  if (!plan.refine || !value) return;
  const Untraced untraced;
  Ref description = run_python([&] { return PyObject_CallFunction(plan.refine.get(), "iO", refusal.index, value); });
  if (description.get() != Py_None) throw Refined{std::move(description)};
}

PyObject* Call::run() {
  arguments.inform_torch();
  if (!plan.is_kernel()) return call_host(plan, arguments);
  launch(plan, arguments, keywords);
  Py_RETURN_NONE;
}

}  // namespace kilnjit
