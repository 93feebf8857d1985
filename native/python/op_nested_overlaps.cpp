// The methods of OpCall that check arrays inside a struct or a container for overlaps. The rules are those for an array
// with no declared shape.
#include <deque>

#include "core/overlap.h"
#include "python/op_call.h"
#include "python/step.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

// A list may contain itself. The call refuses that, so the search only has to end.
constexpr int kMaxDepth = 16;

template <class Visitor>
void for_each_array_in(PyObject* value, const Visitor& visit, int depth = 0) {
  if (!value || value == Py_None || PyFloat_Check(value) || PyLong_Check(value) || PyUnicode_Check(value)) return;
  const Ref kept = Ref::borrow(value);  // Reading an array can run Python code, which could change its container.
  if (!is_container(value)) {
    ScopedHold hold;
    Array array;
    if (try_read_elements(array_behind(value), array, hold)) visit(value, array);
  } else if (depth < kMaxDepth && PyDict_Check(value)) {
    Py_ssize_t position = 0;
    PyObject* item;
    while (PyDict_Next(value, &position, nullptr, &item)) for_each_array_in(item, visit, depth + 1);
  } else if (depth < kMaxDepth) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      for_each_array_in(PySequence_Fast_GET_ITEM(value, i), visit, depth + 1);
    }
  }
}

bool any_meet(std::vector<Bounds>& bounds) {
  std::ranges::sort(bounds, {}, &Bounds::first);
  return std::ranges::adjacent_find(bounds, &Bounds::meets) != bounds.end();
}

struct PassedArray {
  ScopedHold hold;
  Array array;
  PyObject* object;
  PyObject* name;  // The name of the argument that is the array, or that has it inside.
  bool is_written;
};

}  // namespace

// A quick first test. It ignores the parameters' types, so it cannot tell which arrays are written.
bool OpCall::may_have_nested_overlap() const {
  const std::span passed(passed_, family_->parameter_names.size());
  std::vector<Bounds> bounds;
  const auto add_bounds = [&](PyObject*, const Array& array) { bounds.push_back(bounds_of(array)); };
  for (PyObject* value : passed) {
    if (value && is_container(value)) for_each_array_in(value, add_bounds);
  }
  if (bounds.empty()) return false;
  for (PyObject* value : passed) {
    if (value && !is_container(value)) for_each_array_in(value, add_bounds);
  }
  for (size_t index = 0; index < array_count(); ++index) {
    if (has_given_elements(index)) bounds.push_back(bounds_of(given_array(index)));
  }
  return any_meet(bounds);
}

// An output is zeroed before the call is packed, so even an array that is passed by copy must not overlap it.
[[gnu::noinline]] void OpCall::refuse_overlaps_with_zeroed(size_t output) {
  for (size_t index = 0; index < family_->parameter_names.size(); ++index) {
    for_each_array_in(passed_[index], [&](PyObject* object, const Array& array) {
      if (!may_overlap(array, given_array(output))) return;
      PyObject* name = family_->parameter_names[index].get();
      raise_from("_refuse_array", "sOOO", "unshaped_overlap", name, object, op_.array_names[output].get());
    });
  }
}

// `constant` is an entry of the operator's `values`. It may be an array, or contain arrays.
[[gnu::noinline]] void OpCall::refuse_overlaps_with_constant(PyObject* constant) {
  for_each_array_in(constant, [&](PyObject* object, const Array& array) {
    PyObject* other_name = find_overlap_with_named(array, false);
    if (other_name) raise_from("_refuse_array", "ssOO", "unshaped_overlap", "values", object, other_name);
  });
}

[[gnu::noinline]] void OpCall::refuse_nested_overlaps() {
  if (!may_have_nested_overlap()) return;
  // Only the packed call knows which arrays are passed by address, and which of those may be written.
  const Ref step = bind_variant(variant_->callable.get());
  const Call& call = call_of(step.get());
  std::deque<PassedArray> arrays;
  call.arguments.for_each_array([&](PyObject* object, size_t index, bool is_written) {
    const size_t argument = index < call.plan.argument_count ? index : call.plan.parameters[index].owner;
    const ArgumentRule& rule = variant_->arguments[argument];
    if (!rule.is_passed()) return;
    PassedArray& found = arrays.emplace_back();
    found.object = object;
    found.name = family_->parameter_names[rule.index].get();
    found.is_written = is_written;
    if (!try_read_elements(object, found.array, found.hold)) arrays.pop_back();
  });

  for (auto own = arrays.begin(); own != arrays.end(); ++own) {
    PyObject* other_name = find_overlap_with_named(own->array, own->is_written);
    for (auto earlier = arrays.begin(); earlier != own && !other_name; ++earlier) {
      const bool is_either_written = own->is_written || earlier->is_written;
      if (is_either_written && overlap_in_part(own->array, earlier->array)) other_name = earlier->name;
    }
    if (other_name) raise_from("_refuse_array", "sOOO", "unshaped_overlap", own->name, own->object, other_name);
  }
}

}  // namespace kilnjit
