// The methods of OpCall that handle arrays that share memory. A call must behave as if it read all inputs before
// writing. So an input that overlaps a written array is copied, provided that the kilnjit.op declares the input's
// shape. Any other conflict is refused, including one with an array inside a struct or a container.
#include <deque>

#include "core/overlap.h"
#include "python/markers.h"
#include "python/op_call.h"
#include "python/step.h"
#include "python/tensor_map.h"

namespace kilnjit {
namespace {

// Stops the recursion if a list contains itself. No error is needed here: packing the arguments rejects such a list.
constexpr int kMaxDepth = 16;

template <class Visitor>
void for_each_array_in(PyObject* value, const Visitor& visit, int depth = 0) {
  if (!value || value == Py_None || PyFloat_Check(value) || PyLong_Check(value) || PyUnicode_Check(value)) return;
  const Ref kept = Ref::borrow(value);  // Reading an array can run Python code that modifies the container.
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
  PyObject* name;  // The name of the argument that is, or contains, the array.
  bool is_written;
};

}  // namespace

bool try_read_elements(PyObject* value, Array& array, Hold& hold) {
  if (Py_IS_TYPE(value, &strided_type)) value = unwrapped(value);
  const Exporter exporter = exporter_of(value);
  if (exporter == Exporter::handle || exporter == Exporter::unusual) return false;
  return try_read_array(value, exporter, array, hold) && array.element_count() > 0;
}

inline Bounds OpCall::given_bounds(size_t index) const {
  if (!has_given_elements(index)) return {0, 0};
  if (is_copied(index) || !are_contiguous_[index]) [[unlikely]]
    return bounds_of(given_array(index));
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(arrays_[index].data));
  return {address, address + counts_[index] * arrays_[index].itemsize};
}

// Copies each input that overlaps a written array, or refuses the call. Returns true if it made a copy.
bool OpCall::separate_overlaps() {
  const ArrayUse* uses = variant_->arrays.data();
  const size_t count = array_count();
  for (size_t index = 0; index < count; ++index) writes_given_array_ |= originals_[index] && uses[index].is_written;
  if (variant_->passes_other_arrays) refuse_overlaps_with_other_arrays();
  if (!writes_given_array_) return false;
  for (const ArgumentRule& rule : variant_->arguments) {
    if (rule.source == ArgumentRule::Source::constant) refuse_overlaps_with_constant(rule.constant.get());
  }

  Bounds bounds[kMaxArrays];
  bool has_copied = false;
  for (size_t later = 0; later < count; ++later) {
    if (uses[later].is_zeroed && has_given_elements(later)) refuse_overlaps_with_zeroed(later);
    bounds[later] = given_bounds(later);
    for (size_t earlier = 0; earlier < later; ++earlier) {
      if (!bounds[earlier].meets(bounds[later])) [[likely]]
        continue;
      if (uses[earlier].is_written) has_copied |= separate_pair(earlier, later);
      if (uses[later].is_written) has_copied |= separate_pair(later, earlier);
    }
  }
  return has_copied;
}

[[gnu::noinline]] bool OpCall::separate_pair(size_t written, size_t other) {
  if (!may_overlap(given_array(written), given_array(other))) return false;
  PyObject* other_name = op_.array_names[other].get();
  if (variant_->arrays[written].is_zeroed) refuse_array(written, "cleared_overlap", other_name);
  if (is_same_view(given_array(written), given_array(other))) {
    // The same view is passed twice. If only one of the two is copied, the copy-back would undo writes to the other.
    const bool is_written_twice = variant_->arrays[other].is_written;
    if (is_written_twice && will_be_copied(written) != will_be_copied(other)) {
      refuse_array(written, "written_overlap", other_name);
    }
    return false;
  }
  if (variant_->arrays[other].is_written) refuse_array(written, "written_overlap", other_name);
  if (is_copied(other) || will_be_copied(written)) return false;
  use_contiguous_copy(other);
  return true;
}

// `array` has no declared shape. Returns the name of an op input or output that overlaps it unsafely, or null.
PyObject* OpCall::find_overlap_with_named(const Array& array, bool is_written) const {
  for (size_t index = 0; index < array_count(); ++index) {
    const ArrayUse& use = variant_->arrays[index];
    if (!has_given_elements(index) || !(use.is_written || is_written)) continue;
    const bool must_be_apart = use.is_zeroed || (use.is_written && is_written && will_be_copied(index));
    const auto collide = must_be_apart ? may_overlap : overlap_in_part;
    if (collide(array, given_array(index))) return op_.array_names[index].get();
  }
  return nullptr;
}

// Refuses an overlap that involves an array with no declared shape. Copying that array would be unsafe, since
// nothing says which memory the function reaches through the array's pointer.
[[gnu::noinline]] void OpCall::refuse_overlaps_with_other_arrays() {
  const std::vector<ArgumentRule>& rules = variant_->arguments;
  const auto is_given = [&](const ArgumentRule& rule) {
    return rule.is_other_array() && passed_[rule.index] && passed_[rule.index] != Py_None;
  };
  const auto is_written = [&](const ArgumentRule& rule) {
    return rule.source == ArgumentRule::Source::written && is_given(rule);
  };
  if (!writes_given_array_ && std::ranges::none_of(rules, is_written)) return;

  for (auto rule = rules.begin(); rule != rules.end(); ++rule) {
    ScopedHold hold;
    Array array;
    if (!is_given(*rule) || !try_read_elements(passed_[rule->index], array, hold)) continue;
    const auto refuse_overlap_with = [&](PyObject* name) {
      PyObject* own_name = family_->parameter_names[rule->index].get();
      raise_from("_refuse_array", "sOOO", "unshaped_overlap", own_name, passed_[rule->index], name);
    };
    if (PyObject* name = find_overlap_with_named(array, is_written(*rule))) refuse_overlap_with(name);
    for (auto earlier = rules.begin(); earlier != rule; ++earlier) {
      if (!is_given(*earlier) || !(is_written(*rule) || is_written(*earlier))) continue;
      ScopedHold earlier_hold;
      Array earlier_array;
      if (!try_read_elements(passed_[earlier->index], earlier_array, earlier_hold)) continue;
      if (overlap_in_part(array, earlier_array)) refuse_overlap_with(family_->parameter_names[earlier->index].get());
    }
  }
}

// A quick filter for refuse_nested_overlaps. It only compares address ranges, and ignores which arrays are written.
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

// `output` is zeroed before the arguments are packed, so even an array that packing copies must not overlap `output`.
[[gnu::noinline]] void OpCall::refuse_overlaps_with_zeroed(size_t output) {
  for (size_t index = 0; index < family_->parameter_names.size(); ++index) {
    for_each_array_in(passed_[index], [&](PyObject* object, const Array& array) {
      if (!may_overlap(array, given_array(output))) return;
      PyObject* name = family_->parameter_names[index].get();
      raise_from("_refuse_array", "sOOO", "unshaped_overlap", name, object, op_.array_names[output].get());
    });
  }
}

// `constant` is an entry of kilnjit.op's `values=`. It may be an array, or contain arrays.
[[gnu::noinline]] void OpCall::refuse_overlaps_with_constant(PyObject* constant) {
  for_each_array_in(constant, [&](PyObject* object, const Array& array) {
    PyObject* other_name = find_overlap_with_named(array, false);
    if (other_name) raise_from("_refuse_array", "ssOO", "unshaped_overlap", "values", object, other_name);
  });
}

[[gnu::noinline]] void OpCall::refuse_nested_overlaps() {
  if (!may_have_nested_overlap()) return;
  // Pack the arguments, since only packing reveals which nested arrays are passed by address, and which may be written.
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
