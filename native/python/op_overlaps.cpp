// The methods of OpCall for arrays that share memory. A call behaves as if it read all its inputs before writing.
#include "core/overlap.h"
#include "python/markers.h"
#include "python/op_call.h"

namespace kilnjit {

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
    // If only one of the two is copied, copying it back would undo the writes to the other.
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

// `array` has no declared shape. Returns the name of a declared array that it conflicts with, or null.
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

// The function may use any part of an array with no declared shape, so a copy might not do. An overlap is refused.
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

}  // namespace kilnjit
