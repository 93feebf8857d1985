#include "python/torch_tensors.h"

#include <algorithm>
#include <span>

#include "python/exporter.h"
#include "python/refusal.h"
#include "python/torch_api.h"
#include "python/torch_operators.h"
#include "python/untraced.h"

namespace kilnjit {
namespace {

[[gnu::cold, gnu::noinline]] void refuse_if_traced() {
  // An import can release the GIL, so it must not run while a static's initialisation holds its lock.
  static PyObject* active_tracer = nullptr;
  const Untraced untraced;
  if (!active_tracer) active_tracer = imported(modules::kTracers, "active_tracer").release();
  Ref tracer = own(PyObject_CallNoArgs(active_tracer));
  if (tracer.get() != Py_None) refuse_with_object("traced", std::move(tracer));
}

[[gnu::noinline]] bool is_instance_of_tensor(PyObject* object) {
  static PyObject* const module_name = intern("torch");
  static PyObject* const class_name = intern("Tensor");
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  const Ref type = module ? optional_attribute(module, class_name) : Ref();
  return type && PyType_Check(type.get()) && PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.get()));
}

}  // namespace

void TorchTensors::grow() {
  capacity_ *= 2;
  auto larger = std::make_unique<Item[]>(capacity_);
  std::copy_n(items_, count_, larger.get());
  on_heap_ = std::move(larger);
  items_ = on_heap_.get();
}

[[gnu::flatten]] void TorchTensors::inform_torch() const {
  if (torch_may_be_tracing()) [[unlikely]]
    refuse_if_traced();
  const std::span items(items_, count_);
  GradientTest test;
  for (const Item& item : items) {
    if (test.needs_gradient(item.tensor)) refuse_argument("gradient", item.index);
  }
  for (const Item& item : items) {
    // Within a torch operator, the schema says what is written, and torch increments those versions itself.
    if (item.use == Use::written || (item.use == Use::unknown && !is_in_torch_operator())) note_write(item.tensor);
  }
}

bool is_torch_tensor(PyObject* object) {
  if (has_last_torch_type(object)) return true;
  const Exporter exporter = exporter_of(object);
  return exporter == Exporter::unusual ? is_instance_of_tensor(object) : exporter == Exporter::torch;
}

void check_copy_of(PyObject* array) {
  if (!is_torch_tensor(array)) return;
  if (torch_may_be_tracing()) refuse_if_traced();
  if (needs_gradient(array)) refuse("gradient");
}

}  // namespace kilnjit
