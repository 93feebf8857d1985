// The support object "pybind11" has all of pybind11's ordinary functions, and the code below. That code binds the
// functions of a module that load_inline has generated. include/kilnjit/detail/module.h says why.
//
// It does at run time what pybind11's templates do for each signature: it has the same casters, tries them in the same
// order, and writes the same signature for docstrings and errors.
#include <kilnjit/detail/module.h>
#include <torch/extension.h>

#include "common.h"

#pragma GCC visibility push(hidden)
namespace kilnjit::module {

namespace py = pybind11;

// A Slot holds one caster or one result, and destroys it.
struct Slot {
  alignas(16) unsigned char bytes[kMaxSize];
  void (*destroy)(void*) = nullptr;

  ~Slot() {
    if (destroy) destroy(bytes);
  }
};

struct Argument {
  const char* name;
  void* (*load)(Slot& slot, py::handle object, bool may_convert);  // Returns the value's address, or null.
};

struct Result {
  const char* name;
  void (*destroy)(void*);
  py::handle (*cast)(void* value, py::detail::function_call& call);
};

namespace {

template <class T>
constexpr bool kIsPassedAsAssumed = std::is_arithmetic_v<T> || !std::is_trivially_destructible_v<T>;

template <class T>
void destroy(void* value) {
  static_assert(sizeof(T) <= sizeof(Slot::bytes) && alignof(T) <= alignof(Slot));
  static_cast<T*>(value)->~T();
}

template <class T>
void* load(Slot& slot, py::handle object, bool may_convert) {
  static_assert(kIsPassedAsAssumed<T>);
  using Caster = py::detail::make_caster<T>;
  Caster* caster = new (slot.bytes) Caster();
  slot.destroy = destroy<Caster>;
  return caster->load(object, may_convert) ? &py::detail::cast_op<T&>(*caster) : nullptr;
}

template <class T>
py::handle cast(void* value, py::detail::function_call& call) {
  static_assert(kIsPassedAsAssumed<T>);
  const auto policy = py::detail::return_value_policy_override<T>::policy(call.func.policy);
  return py::detail::make_caster<T>::cast(std::move(*static_cast<T*>(value)), policy, call.parent);
}

template <class T>
constexpr auto kName = py::detail::make_caster<T>::name;

struct Function {
  Signature signature;
  void (*address)();
};

void invoke(const Function* function, void* const* values, Slot* result) {
  function->signature.call(function->address, values, result->bytes);
  result->destroy = function->signature.result->destroy;
}

py::handle dispatch(py::detail::function_call& call) {
  const Function function = {*static_cast<const Signature*>(call.func.data[0]),
                             reinterpret_cast<void (*)()>(call.func.data[1])};
  const Signature& signature = function.signature;
  // The slots are made one by one, so that a call pays only for the arguments that it has.
  struct Slots {
    Slot* first;
    int count = 0;
    ~Slots() {
      while (count > 0) first[--count].~Slot();
    }
  } slots = {static_cast<Slot*>(__builtin_alloca(sizeof(Slot) * signature.count))};
  void** values = static_cast<void**>(__builtin_alloca(sizeof(void*) * signature.count));
  for (int index = 0; index < signature.count; ++index) {
    Slot* slot = new (slots.first + slots.count++) Slot;
    values[index] = signature.arguments[index]->load(*slot, call.args[index], call.args_convert[index]);
    if (!values[index]) return PYBIND11_TRY_NEXT_OVERLOAD;
  }
  Slot result;
  torch::wrap_pybind_function(invoke)(&function, values, &result);
  return signature.result->cast(result.bytes, call);
}

struct Binding : py::cpp_function {
  Binding(py::module_& module, const char* name, const char* doc, const Signature& signature, void (*address)()) {
    auto record = make_function_record();
    record->impl = dispatch;
    record->data[0] = const_cast<Signature*>(&signature);
    record->data[1] = reinterpret_cast<void*>(address);
    record->nargs_pos = signature.count;
    record->has_args = false;
    record->has_kwargs = false;
    const py::object sibling = py::getattr(module, name, py::none());
    py::detail::process_attributes<py::name, py::scope, py::sibling, const char*>::init(
        py::name(name), py::scope(module), py::sibling(sibling), doc, record.get());

    std::string text = "(";
    for (int index = 0; index < signature.count; ++index) {
      text.append(index ? ", {" : "{").append(signature.arguments[index]->name).append("}");
    }
    text.append(") -> ").append(signature.result->name);
    const std::type_info* const no_classes[] = {nullptr};
    initialize_generic(std::move(record), text.c_str(), no_classes, signature.count);
  }
};

}  // namespace

void define(void* module, const char* name, const char* doc, const Signature& signature, void (*address)()) {
  py::module_& owner = *static_cast<py::module_*>(module);
  owner.add_object(name, Binding(owner, name, doc, signature, address), true);
}

#define KILNJIT_ARGUMENT(...) \
  template <>                 \
  const Argument Converter<__VA_ARGS__>::argument = {kName<__VA_ARGS__>.text, load<__VA_ARGS__>};
#define KILNJIT_RESULT(...) \
  template <>               \
  const Result Converter<__VA_ARGS__>::result = {kName<__VA_ARGS__>.text, destroy<__VA_ARGS__>, cast<__VA_ARGS__>};

KILNJIT_ARGUMENT(bool)
KILNJIT_ARGUMENT(int)
KILNJIT_ARGUMENT(unsigned)
KILNJIT_ARGUMENT(long)
KILNJIT_ARGUMENT(unsigned long)
KILNJIT_ARGUMENT(float)
KILNJIT_ARGUMENT(double)
KILNJIT_ARGUMENT(std::string)
KILNJIT_ARGUMENT(std::vector<int>)
KILNJIT_ARGUMENT(std::vector<long>)
KILNJIT_ARGUMENT(at::Tensor)
KILNJIT_ARGUMENT(std::optional<at::Tensor>)
KILNJIT_ARGUMENT(std::vector<at::Tensor>)

KILNJIT_RESULT(bool)
KILNJIT_RESULT(int)
KILNJIT_RESULT(long)
KILNJIT_RESULT(float)
KILNJIT_RESULT(double)
KILNJIT_RESULT(std::string)
KILNJIT_RESULT(at::Tensor)
KILNJIT_RESULT(std::vector<at::Tensor>)
KILNJIT_RESULT(std::tuple<at::Tensor, at::Tensor>)

template <>
const Result Converter<void>::result = {kName<py::detail::void_type>.text, nullptr,
                                        [](void*, py::detail::function_call&) { return py::none().release(); }};

}  // namespace kilnjit::module
#pragma GCC visibility pop

// An extension that defines a module of its own replaces the first of these, and lacks the second.
extern "C" __attribute__((weak)) PyObject* PyInit_kilnjit_module();
extern "C" __attribute__((weak, visibility("hidden"))) void kilnjit_define_functions(void* module);

PYBIND11_MODULE(kilnjit_module, m) { kilnjit_define_functions(&m); }
