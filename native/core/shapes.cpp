#include "core/shapes.h"

#include <algorithm>
#include <optional>

namespace kilnjit {
namespace {

// Returns the array's shape without its leading batch dimensions.
const int64_t* declared_sizes(const ArrayRule& rule, const Array& array) {
  return array.shape + (array.ndim - rule.dimensions.size());
}

// An axis has no gaps if its stride is 1, or if a step along it spans exactly the whole length of some other axis.
bool has_gaps(const Array& array, const int64_t* strides, int axis) {
  if (array.shape[axis] <= 1 || strides[axis] == 1) return false;
  for (int other = 0; other < array.ndim; ++other) {
    if (other != axis && strides[axis] == strides[other] * array.shape[other]) return false;
  }
  return true;
}

}  // namespace

bool ArrayRule::can_follow_strides(const Array& array) const {
  const auto is_named = [&](int axis) {
    return std::ranges::any_of(named_axes, [&](int named) { return named == axis || named + array.ndim == axis; });
  };
  int64_t strides[kMaxRank];
  array.element_strides(strides);
  if (named_axes.empty()) return true;
  // An axis is *named* if the kernel is passed its stride. If the last axis is named, the kernel may expect a permuted
  // layout, so allow any order of axes. The kernel computes the other strides from sizes, so their axes must lack gaps.
  if (is_named(array.ndim - 1)) {
    for (int axis = 0; axis < array.ndim; ++axis) {
      if (!is_named(axis) && has_gaps(array, strides, axis)) return false;
    }
    return true;
  }
  int64_t dense_stride = 1;
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    if (is_named(axis)) {
      dense_stride = strides[axis];
    } else if (array.shape[axis] != 1 && strides[axis] != dense_stride) {
      return false;
    }
    dense_stride *= array.shape[axis];
  }
  return true;
}

Batch bind_inputs(std::span<const ArrayRule> rules, const Scope& scope) {
  std::optional<Batch> batch;
  for (size_t index = 0; index < rules.size(); ++index) {
    const ArrayRule& rule = rules[index];
    const Array& array = scope.arrays[index];
    if (rule.has_any_shape) continue;
    const int batch_rank = array.ndim - static_cast<int>(rule.dimensions.size());
    if (batch_rank < 0 || (batch_rank > 0 && !rule.has_batch)) throw Misfit{};
    if (rule.has_batch) {
      const Batch leading(array.shape, batch_rank);
      if (batch && !are_equal(*batch, leading)) throw Misfit{};
      batch = leading;
    }
    const int64_t* size = declared_sizes(rule, array);
    for (const Dimension& dimension : rule.dimensions) {
      if (dimension.binds) scope.slots[dimension.size.index] = *size;
      ++size;
    }
  }
  // Check the sizes in a second pass, because an expression may use a name that is defined by a later input.
  for (size_t index = 0; index < rules.size(); ++index) {
    const int64_t* size = declared_sizes(rules[index], scope.arrays[index]);
    for (const Dimension& dimension : rules[index].dimensions) {
      if (!dimension.binds && dimension.size.evaluate(scope) != *size) throw Misfit{};
      ++size;
    }
  }
  return batch.value_or(Batch());
}

int output_shape(const ArrayRule& rule, Batch batch, const Scope& scope, int64_t* shape) {
  if (!rule.has_batch) batch = {};
  if (batch.size() + rule.dimensions.size() > kMaxRank) throw Misfit{};
  int rank = 0;
  for (const int64_t size : batch) shape[rank++] = size;
  for (const Dimension& dimension : rule.dimensions) shape[rank++] = dimension.size.evaluate(scope);
  // Check for overflow. An empty axis counts as size 1 here, which ensures that the strides cannot overflow either.
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] < 0 || __builtin_mul_overflow(count, std::max<int64_t>(shape[axis], 1), &count)) throw Misfit{};
  }
  return rank;
}

}  // namespace kilnjit
