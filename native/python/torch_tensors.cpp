#include "python/torch_tensors.h"

#include <algorithm>
#include <optional>
#include <span>

#include "python/exporter.h"
#include "python/refusal.h"
#include "python/tensor_map.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

// A list can contain itself, so the search for tensors stops at this depth.
constexpr int kMaxNesting = 32;

// libtorch's functions for querying autograd. They are looked up by mangled name, so the look-up fails safely if torch
// changes their parameters.
struct Autograd {
  bool (*is_grad_enabled)();
  bool (*requires_grad)(const torch::TensorImpl*);
  const torch::Tensor& (*tangent)(const torch::TensorImpl*, uint64_t level, const torch::Tensor&);
  int32_t (*is_defined)(const torch::Tensor*, bool* out);

  bool has_tangent(const torch::Tensor& tensor) const {
    bool result = true;
    is_defined(&tangent(tensor.impl, 0, tensor), &result);
    return result;
  }
};

[[gnu::cold, gnu::noinline]] const Autograd* find_autograd() {
  using torch::find;
  static Autograd found;
  const bool has_all = find(found.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv") &&
                       find(found.requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv") &&
                       find(found.tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE") &&
                       find(found.is_defined, "aoti_torch_is_defined");
  return has_all ? &found : nullptr;
}

[[gnu::cold, gnu::noinline]] bool ask_python(const char* function, PyObject* value) {
  return is_true(call_imported(modules::kOutputs, function, "(O)", value).get());
}

// Says whether forward-mode autograd is in use. If not, callers skip asking for a tensor's tangent, which takes a lock.
bool is_forward_mode_on() {
  static PyObject *globals, *name, *no_level;
  if (!globals) [[unlikely]] {
    name = intern("_current_level");
    no_level = checked(PyLong_FromLong(-1));  // Small ints are singletons, so this can be compared by address.
    globals = imported(modules::kForwardAd, "__dict__").release();
  }
  return PyDict_GetItemWithError(globals, name) != no_level;
}

bool is_read_natively(PyObject* value) { return has_last_torch_type(value) || exporter_of(value) == Exporter::torch; }

// Says whether autograd tracks a tensor. `is_forward_mode` caches is_forward_mode_on() across the tensors of one call.
bool is_tracked(PyObject* object, std::optional<bool>& is_forward_mode) {
  if (is_read_natively(object)) [[likely]] {
    const torch::Tensor& tensor = torch_tensor_in(object);
    if (torch::is_unknown_to_autograd(tensor)) return false;
    static const Autograd* const autograd = find_autograd();
    if (autograd) [[likely]] {
      if (!is_forward_mode) is_forward_mode = is_forward_mode_on();
      const bool is_recorded = autograd->requires_grad(tensor.impl) && autograd->is_grad_enabled();
      if (!is_recorded && !(*is_forward_mode && autograd->has_tangent(tensor))) return false;
    }
  }
  return ask_python("needs_gradient", object);
}

bool needs_gradient_within(PyObject* value, int depth) {
  if (!has_last_torch_type(value)) {
    if (value == Py_None || PyLong_Check(value) || PyFloat_Check(value) || PyUnicode_Check(value)) return false;
    if (is_container(value)) {
      if (depth == kMaxNesting) fail("ArgumentError", "an argument is nested more than %d levels deep.", kMaxNesting);
      const Ref items = PyDict_Check(value) ? own(PyDict_Values(value)) : Ref::borrow(value);
      return std::ranges::any_of(items_of(items.get()),
                                 [&](const Ref& item) { return needs_gradient_within(item.get(), depth + 1); });
    }
    value = array_behind(value);
    if (!is_torch_tensor(value)) return false;
  }
  std::optional<bool> is_forward_mode;
  return is_tracked(value, is_forward_mode);
}

[[gnu::cold, gnu::noinline]] void refuse_if_traced() {
  // Do not import in the static's initialiser: C++ holds a lock there, and an import can release the GIL and deadlock.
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
  std::optional<bool> is_forward_mode;
  for (const Item& item : items) {
    if (is_tracked(item.tensor, is_forward_mode)) refuse_argument("gradient", item.index);
  }
  for (const Item& item : items) {
    // Treat `unknown` as written, except in a torch operator: there torch bumps versions itself, as the schema says.
    if (item.use == Use::written || (item.use == Use::unknown && !is_in_torch_operator())) note_write(item.tensor);
  }
}

bool is_torch_tensor(PyObject* object) {
  if (has_last_torch_type(object)) return true;
  const Exporter exporter = exporter_of(object);
  return exporter == Exporter::unusual ? is_instance_of_tensor(object) : exporter == Exporter::torch;
}

bool needs_gradient(PyObject* value) { return needs_gradient_within(value, 0); }

void note_write(PyObject* array) {
  if (is_read_natively(array) && torch::try_bump_version(torch_tensor_in(array))) return;
  if (is_torch_tensor(array)) ask_python("note_write", array);
}

void check_copy_of(PyObject* array) {
  if (!is_torch_tensor(array)) return;
  if (torch_may_be_tracing()) refuse_if_traced();
  if (needs_gradient(array)) refuse("gradient");
}

}  // namespace kilnjit
