#include "python/op_call.h"

#include "core/call_kind.h"
#include "python/callable.h"
#include "python/markers.h"
#include "python/numbers.h"
#include "python/step.h"
#include "python/stream.h"
#include "python/tensor_map.h"
#include "python/torch_tensors.h"

namespace kilnjit {
namespace {

size_t position_in(const std::vector<Ref>& names, PyObject* keyword) {
  return position_of(keyword, names.size(), [&](size_t index) { return names[index].get(); });
}

bool all_hold(const std::vector<Expression>& conditions, const Scope& scope) {
  return std::ranges::all_of(conditions, [&](const Expression& condition) { return condition.evaluate(scope) != 0; });
}

bool is_zero(PyObject* value) { return PyLong_Check(value) && !is_true(value); }

}  // namespace

OpCall::~OpCall() {
  for (size_t index = 0; index < hold_count_; ++index) holds_[index].release();
  for (size_t index = 0; index < kept_count_; ++index) Py_DECREF(kept_[index]);
}

PyObject* OpCall::keep(Ref object) {
  PyObject* borrowed = object.get();
  if (kept_count_ < std::size(kept_)) {
    kept_[kept_count_++] = object.release();
  } else {
    more_kept_.push_back(std::move(object));
  }
  return borrowed;
}

void OpCall::refuse_array(size_t index, const char* reason, PyObject* detail) const {
  PyObject* value = originals_[index] ? originals_[index] : objects_[index];
  raise_from("_refuse_array", "sOOO", reason, op_.array_names[index].get(), value, detail);
}

void OpCall::take_inputs() {
  for (size_t index = 0; index < array_count(); ++index) {
    const bool is_positional = index < op_.input_count && index < given_.count;
    originals_[index] = is_positional ? given_.values[index] : nullptr;
  }
  for (size_t i = 0; i < keyword_count(given_.keyword_names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(given_.keyword_names, i);
    PyObject* value = given_.values[given_.count + i];
    const size_t index = position_in(op_.array_names, name);
    if (index == array_count()) continue;
    if (originals_[index]) raise_from("_refuse", "sO", "twice", name);
    if (index < op_.input_count || value != Py_None) originals_[index] = value;
  }
  for (size_t index = 0; index < op_.input_count; ++index) {
    if (!originals_[index]) raise_from("_refuse", "sO", "missing", op_.array_names[index].get());
  }
}

bool OpCall::is_for_jax() const {
  for (size_t index = 0; index < op_.input_count; ++index) {
    PyObject* input = originals_[index];
    if (has_last_torch_type(input) || has_last_numpy_type(input) || exporter_of(input) != Exporter::jax) continue;
    if (index == 0) return true;
    // This input is from JAX but the first is not. Such a call needs to go through JAX only if this input is a tracer.
    if (is_true(own(PyObject_CallMethod(self_, "_is_traced", "(O)", input)).get())) return true;
  }
  return false;
}

void OpCall::prepare(bool refuses_gradients) {
  for (size_t index = 0; index < array_count(); ++index) {
    objects_[index] = originals_[index];
    if (objects_[index]) read(index);
  }
  find_family(0);
  if (family_->uses_sms) {
    if (const int green_sms = count_green_sms()) find_family(green_sms);
  }
  take_other_arguments();
  if (refuses_gradients) refuse_gradients();
  try {
    fit_sizes();
    if (separate_overlaps()) [[unlikely]]
      fit_sizes();  // An overlapping array was copied. The copy's strides may select a different variant.
    make_outputs();
    plan_staging();
    is_skipped_ = !has_work();
    if (!is_skipped_) make_arguments();
    if (passes_container_ && !is_skipped_) [[unlikely]]
      refuse_nested_overlaps();
  } catch (const Misfit&) {
    explain_misfit();
  }
}

void OpCall::fit_sizes() {
  bind_shapes();
  if (!all_hold(family_->conditions, scope())) throw Misfit{};
  find_variant();
}

// If the call will run in a CUDA green context, returns that context's number of multiprocessors. Otherwise returns 0.
[[gnu::noinline]] int OpCall::count_green_sms() const {
  FrameworkSet frameworks = 0;
  int device = kAnyDevice;
  for (size_t index = 0; index < op_.input_count; ++index) {
    if (arrays_[index].device < 0) continue;
    if (device < 0) device = arrays_[index].device;
    frameworks |= bit(arrays_[index].framework);
  }
  try {
    return family_->table->multiprocessor_limit(device, current_stream(*family_->table, frameworks, device));
  } catch (const Refusal&) {  // torch and CuPy have different current streams. The call itself raises that later.
    return 0;
  }
}

void OpCall::find_family(int green_sms) {
  for (const auto& family : op_.families) {
    if (!family->matches({arrays_, op_.input_count}, green_sms)) continue;
    family_ = family.get();
    return;
  }
  add_family(green_sms);
}

void OpCall::add_family(int green_sms) {
  const std::span<const Array> inputs(arrays_, op_.input_count);
  const Untraced untraced;
  const Ref dtypes = own(PyTuple_New(std::ssize(inputs)));
  for (size_t index = 0; index < inputs.size(); ++index) {
    PyTuple_SET_ITEM(dtypes.get(), index, checked(PyUnicode_FromString(name_of(inputs[index].dtype))));
  }
  Ref description = run_python(
      [&] { return PyObject_CallMethod(self_, "_family", "Oii", dtypes.get(), inputs[0].device, green_sms); });
  auto family = std::make_unique<Family>(std::move(description), inputs, green_sms);
  if (family->uses_sms) family->table = &table_of(attribute(self_, "_platform").get());
  family_ = op_.families.emplace_back(std::move(family)).get();
}

void OpCall::take_other_arguments() {
  const std::vector<Ref>& names = family_->parameter_names;
  if (given_.count > op_.input_count + names.size()) {
    raise_from("_refuse_call", "Osn", family_->description.get(), "too_many", static_cast<Py_ssize_t>(given_.count));
  }
  for (size_t index = 0; index < names.size(); ++index) {
    const size_t position = op_.input_count + index;
    passed_[index] = position < given_.count ? given_.values[position] : nullptr;
    if (passed_[index]) passes_container_ |= is_container(passed_[index]);
  }
  for (size_t i = 0; i < keyword_count(given_.keyword_names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(given_.keyword_names, i);
    const size_t index = position_in(names, name);
    if (index < names.size()) {
      if (passed_[index]) raise_from("_refuse", "sO", "twice", name);
      passed_[index] = given_.values[given_.count + i];
      passes_container_ |= is_container(passed_[index]);
    } else if (position_in(op_.array_names, name) == array_count()) {
      raise_from("_refuse_call", "OsO", family_->description.get(), "keyword", name);
    }
  }
  for (const IntegerParameter& parameter : family_->integers) {
    PyObject* value = passed_[parameter.index];
    PyObject* name = names[parameter.index].get();
    if (value == Py_None) value = nullptr;
    if (!value && !parameter.default_value) raise_from("_refuse", "sO", "missing_integer", name);
    long long number = parameter.default_value.value_or(0);
    if (value && !read_integer(value, INT64_MIN, INT64_MAX, number)) raise_from("_refuse", "sO", "integer", name);
    slots_[parameter.slot] = number;
  }
}

void OpCall::refuse_gradients() const {
  const auto check = [&](PyObject* value, const Ref& name) {
    if (value && needs_gradient(value)) raise_from("_refuse", "sO", "gradient", name.get());
  };
  for (size_t index = 0; may_have_tensors_ && index < array_count(); ++index)
    check(originals_[index], op_.array_names[index]);
  const std::vector<Ref>& names = family_->parameter_names;
  for (size_t index = 0; index < names.size(); ++index) check(passed_[index], names[index]);
}

void OpCall::find_variant() {
  int64_t key[kMaxValues + 1];
  size_t count = 0;
  for (const Expression& expression : family_->key) key[count++] = expression.evaluate(scope());
  if (family_->is_tuned) key[count++] = kind();
  variant_ = family_->find({key, count});
  if (variant_ && all_hold(variant_->conditions, scope())) [[likely]]
    return;
  if (family_->is_tuned) {
    choose_variant({key, count});
  } else if (!variant_) {
    build_variant({key, count});
  }
  if (!all_hold(variant_->conditions, scope())) throw Misfit{};
}

void OpCall::build_variant(std::span<const int64_t> key) {
  const Untraced untraced;
  const Ref numbers = tuple_of(key.data(), static_cast<int>(key.size()));
  const Ref rules =
      run_python([&] { return PyObject_CallMethod(family_->description.get(), "variant", "(O)", numbers.get()); });
  variant_ = &family_->add(key, Variant(rules.get()));
}

// Asks the Python tuner to pick a variant (a template instance). It may time the candidates on this call's arguments.
void OpCall::choose_variant(std::span<const int64_t> key) {
  const Untraced untraced;
  const Ref positional = list_of(given_.values, given_.count);
  const Ref keywords = own(PyDict_New());
  add_keywords(keywords, given_.keyword_names, given_.values + given_.count);
  const Ref arrays = list_of(objects_, array_count());
  const Ref operands = describe_operands();
  const Ref integers = describe_integers();
  const Ref choice = run_python([&] {
    return PyObject_CallMethod(self_, "_choose", "OOOOOO", family_->description.get(), arrays.get(), operands.get(),
                               integers.get(), positional.get(), keywords.get());
  });
  Variant chosen(attribute(choice.get(), "variant").get());
  is_only_for_this_call_ = is_true(attribute(choice.get(), "is_only_for_this_call").get());
  if (is_true(attribute(choice.get(), "revokes_others").get())) family_->forget_variants();
  if (!variant_ && is_true(attribute(choice.get(), "is_final").get())) {
    variant_ = &family_->add(key, std::move(chosen));
  } else {
    own_variant_ = std::make_unique<Variant>(std::move(chosen));
    variant_ = own_variant_.get();
  }
}

// A call can be skipped if it writes only empty arrays (at least one), and the function's result is not needed.
bool OpCall::has_work() const {
  bool writes_any = false;
  for (size_t index = 0; index < array_count(); ++index) {
    if (!variant_->arrays[index].is_written) continue;
    if (counts_[index] > 0) return true;
    writes_any = true;
  }
  const auto is_written_argument = [&](const ArgumentRule& rule) {
    return rule.source == ArgumentRule::Source::written && passed_[rule.index] && passed_[rule.index] != Py_None;
  };
  return !writes_any || variant_->returns_result || std::ranges::any_of(variant_->arguments, is_written_argument);
}

void OpCall::make_arguments() {
  if (!variant_->scratch.empty()) make_scratch();
  size_t count = 0;
  for (const ArgumentRule& rule : variant_->arguments) {
    argument_arrays_[count] = rule.source == ArgumentRule::Source::array ? &arrays_[rule.index] : nullptr;
    arguments_[count++] = make_argument(rule);
  }
  if (variant_->keyword_names) check_grid();
}

// A grid of zero blocks runs no kernel. Allow such a grid only if an empty array or an integer argument could be the
// cause, and every output is empty or zero-initialised.
void OpCall::check_grid() const {
  // The launch keywords are the last arguments, and the grid is the first keyword.
  PyObject* grid = arguments_[variant_->arguments.size() - keyword_count(variant_->keyword_names.get())];
  const bool is_empty =
      PyTuple_Check(grid) ? std::ranges::any_of(std::span(PySequence_Fast_ITEMS(grid), PyTuple_GET_SIZE(grid)), is_zero)
                          : is_zero(grid);
  if (!is_empty) [[likely]]
    return;
  bool may_be_idle = !family_->integers.empty();
  for (size_t index = 0; index < array_count(); ++index) {
    const bool has_elements = counts_[index] > 0;
    if (has_elements && index >= op_.input_count && !variant_->arrays[index].is_zeroed) throw Misfit{};
    may_be_idle = may_be_idle || (!has_elements && arrays_[index].dtype != Dtype::none);
  }
  if (!may_be_idle) throw Misfit{};
}

// Returns a borrowed reference, or null for an argument that is left out.
PyObject* OpCall::make_argument(const ArgumentRule& rule) {
  using enum ArgumentRule::Source;
  switch (rule.source) {
    case array: {
      PyObject* object = objects_[rule.index];
      if (are_contiguous_[rule.index]) return object;
      return keep(own(PyObject_CallOneArg(reinterpret_cast<PyObject*>(&strided_type), object)));
    }
    case scratch: return scratch_[rule.index];
    case passed:
    case read: return passed_[rule.index];
    case passed_or_default: return passed_[rule.index] == Py_None ? nullptr : passed_[rule.index];
    case written: {
      PyObject* value = passed_[rule.index];
      if (value && value != Py_None) staging_.written.push_back(Ref::borrow(array_behind(value)));
      return value;
    }
    case constant: return rule.constant.get();
    case expression: return keep(own(PyLong_FromLongLong(rule.expression.evaluate(scope()))));
    default: break;
  }
  // The argument is a tuple or a tensor map. A map's items are the array, followed by tensor_map's keyword values.
  Ref items = own(PyTuple_New(std::ssize(rule.items)));
  for (size_t i = 0; i < rule.items.size(); ++i) {
    PyTuple_SET_ITEM(items.get(), i, Py_NewRef(make_argument(rule.items[i])));
  }
  if (rule.source == tuple) return keep(std::move(items));
  return keep(own(new_tensor_map(PySequence_Fast_ITEMS(items.get()), rule.constant.get())));
}

PyObject* OpCall::run() {
  if (is_skipped_) return staging_.after(Ref::borrow(Py_None));
  // Report writes to autograd before the call, since the function may write and then throw.
  for (size_t index = 0; writes_given_array_ && may_have_tensors_ && index < array_count(); ++index) {
    if (is_given_and_written(index)) note_write(originals_[index]);
  }
  staging_.before();
  if (call_observer) [[unlikely]]
    return finish(own(run_observed(bind_variant(variant_->callable.get()).get())));
  PyObject* names = variant_->keyword_names.get();
  const size_t count = variant_->arguments.size() - keyword_count(names);
  return finish(own(call_callable(variant_->callable.get(), arguments_, count, names, argument_arrays_)));
}

inline PyObject* OpCall::finish(Ref result) {
  if (!variant_->returns_result || !has_outputs()) [[likely]]
    return staging_.after(std::move(result));
  const Ref last = own(PyTuple_Pack(1, result.get()));
  const Ref outputs(staging_.after(std::move(result)));
  return PySequence_Concat(outputs.get(), last.get());
}

PyObject* OpCall::bind() {
  for (size_t index = 0; index < array_count(); ++index) {
    if (originals_[index]) staging_.watched.push_back(Ref::borrow(originals_[index]));
    // Report even newly allocated outputs as written: autograd may save them, and the next run overwrites them.
    if (!originals_[index]) staging_.written.push_back(Ref::borrow(objects_[index]));
    if (is_given_and_written(index)) staging_.written.push_back(Ref::borrow(originals_[index]));
  }
  for (size_t index = 0; index < family_->parameter_names.size(); ++index) {
    if (passed_[index]) staging_.watched.push_back(Ref::borrow(passed_[index]));
  }
  if (is_skipped_) return make_idle_step(std::move(staging_));
  if (is_only_for_this_call_) raise_from("_refuse_lasting_use", "()");
  Ref callable = Ref::borrow(variant_->callable.get());
  if (variant_->returns_result && has_outputs()) {
    const Untraced untraced;
    const Ref outputs = std::exchange(staging_.outputs, Ref());
    callable = own(PyObject_CallMethod(self_, "_following", "OO", callable.get(), outputs.get()));
  }
  Ref step = bind_variant(callable.get());
  if (family_->is_tuned) keep_alignment(step.get(), CallKind::kAlignment);
  if (family_->uses_alignments) keep_alignment(step.get(), kMaxAlignment);
  add_staging(step.get(), std::move(staging_));
  return step.release();
}

[[gnu::noinline]] Ref OpCall::bind_variant(PyObject* callable) {
  PyObject* names = variant_->keyword_names.get();
  const size_t count = variant_->arguments.size() - keyword_count(names);
  Ref step = own(bind_callable(callable, arguments_, static_cast<Py_ssize_t>(count), names));
  set_variant(step.get(), variant_->description.get());
  return step;
}

void OpCall::explain_misfit() const {
  raise_from("_explain", "OOO", family_->description.get(), describe_operands().get(), describe_integers().get());
}

// Returns (shape, strides, alignment) for each array, or None for an output that the caller did not pass.
Ref OpCall::describe_operands() const {
  Ref operands = own(PyList_New(0));
  for (size_t index = 0; index < array_count(); ++index) {
    if (!originals_[index]) {
      append(operands.get(), Py_None);
      continue;
    }
    const Array& array = arrays_[index];
    int64_t strides[kMaxRank] = {};
    if (family_->arrays[index].has_stride_expression) array.element_strides(strides);
    const Ref shape = tuple_of(array.shape, array.ndim);
    const long long alignment = family_->uses_alignments ? alignments_[index] : 0;
    append(operands.get(),
           own(Py_BuildValue("OOL", shape.get(), tuple_of(strides, array.ndim).get(), alignment)).get());
  }
  return operands;
}

Ref OpCall::describe_integers() const {
  Ref integers = own(PyList_New(0));
  for (const IntegerParameter& parameter : family_->integers) {
    append(integers.get(), own(PyLong_FromLongLong(slots_[parameter.slot])).get());
  }
  return integers;
}

}  // namespace kilnjit
