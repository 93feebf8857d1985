#include "python/staging.h"

#include "python/exporter.h"
#include "python/torch_tensors.h"

namespace kilnjit {
namespace {

// Runs `target[...] = value`. torch and CuPy queue the assignment on their current stream, which the call also uses.
[[gnu::noinline]] void assign(const Ref& target, PyObject* value) {
  if (exporter_of(target.get()) == Exporter::cupy) {
    call_imported(modules::kOutputs, "assign_to_cupy_array", "OO", target.get(), value);
  } else if (PyObject_SetItem(target.get(), Py_Ellipsis, value) < 0) {
    throw PythonError{};
  }
}

void set_to_zero(const Ref& array) {
  static PyObject* const zero = checked(PyLong_FromLong(0));
  static PyObject* const torch_method = intern("zero_");
  if (exporter_of(array.get()) != Exporter::torch) return assign(array, zero);
  own(PyObject_CallMethodNoArgs(array.get(), torch_method));
}

}  // namespace

void Staging::before() const {
  for (const Ref& argument : watched) {
    if (!needs_gradient(argument.get())) continue;
    fail("ArgumentError", "an argument given to bind() needs a gradient. Run the step under torch.no_grad().");
  }
  // Report the writes to autograd first, because the function may write and then throw.
  for (const Ref& array : written) note_write(array.get());
  fill_copies();
  for (const Ref& array : zeroed) set_to_zero(array);
}

void Staging::fill_copies() const {
  for (const Copy& copy : copies) assign(copy.contiguous, copy.original.get());
}

PyObject* Staging::after(Ref result) const {
  for (const Copy& copy : copies) {
    if (copy.is_written) assign(copy.original, copy.contiguous.get());
  }
  return outputs ? Py_NewRef(outputs.get()) : result.release();
}

int Staging::traverse(visitproc visit, void* arg) const {
  for (const Copy& copy : copies) {
    Py_VISIT(copy.original.get());
    Py_VISIT(copy.contiguous.get());
  }
  for (const auto* list : {&zeroed, &written, &watched}) {
    for (const Ref& item : *list) Py_VISIT(item.get());
  }
  Py_VISIT(outputs.get());
  return 0;
}

}  // namespace kilnjit
