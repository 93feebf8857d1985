#include "python/chores.h"

#include "python/exporter.h"
#include "python/torch_operators.h"

namespace kilnjit {
namespace {

// This is `target[...] = value`. torch and CuPy queue that on their current stream, as kilnjit does the call.
void assign(const Ref& target, PyObject* value) {
  if (PyObject_SetItem(target.get(), Py_Ellipsis, value) < 0) throw PythonError{};
}

void set_to_zero(const Ref& array) {
  static PyObject* const zero = checked(PyLong_FromLong(0));
  static PyObject* const torch_method = intern("zero_");
  if (exporter_of(array.get()) != Exporter::torch) return assign(array, zero);
  own(PyObject_CallMethodNoArgs(array.get(), torch_method));
}

}  // namespace

void Chores::before() const {
  for (const Copy& copy : copies) assign(copy.contiguous, copy.original.get());
  for (const Ref& array : zeroed) set_to_zero(array);
}

PyObject* Chores::after(Ref result) const {
  for (const Ref& array : written) note_write(array.get());
  for (const Copy& copy : copies) {
    if (copy.is_written) assign(copy.original, copy.contiguous.get());
  }
  return outputs ? Py_NewRef(outputs.get()) : result.release();
}

int Chores::traverse(visitproc visit, void* arg) const {
  for (const Copy& copy : copies) {
    Py_VISIT(copy.original.get());
    Py_VISIT(copy.contiguous.get());
  }
  for (const Ref& array : zeroed) Py_VISIT(array.get());
  for (const Ref& array : written) Py_VISIT(array.get());
  Py_VISIT(outputs.get());
  return 0;
}

}  // namespace kilnjit
