// Checks a call's arrays against the shapes given to `kilnjit.op`, as in "x[n] -> y[n]". kilnjit/_op/shapes.py does the
// same for symbolic shapes, and builds the error messages.
#pragma once

#include <algorithm>
#include <span>

#include "core/expression.h"

namespace kilnjit {

// These fields come from Dimension and ArrayRule in kilnjit/_op/rules.py, which documents them.
struct Dimension {
  Expression size;
  bool binds;
};

struct ArrayRule {
  std::vector<Dimension> dimensions;
  bool has_batch;
  bool has_any_shape;
  bool has_stride_expression;
  std::vector<int> named_axes;

  // Says whether a kernel can index the array correctly, given that it receives only the strides of `named_axes`.
  // Throws a Refusal if a stride is not a whole number of elements.
  bool can_follow_strides(const Array& array) const;
};

// The leading dimensions that match `...` in a declared shape.
using Batch = std::span<const int64_t>;

// Shapes are short, so this loop is faster than the memcmp that std::equal would call.
inline bool are_equal(std::span<const int64_t> a, std::span<const int64_t> b) {
  return std::ranges::equal(a, b, [](int64_t left, int64_t right) { return left == right; });
}

// The functions below throw Misfit if a shape is wrong.

// Stores the sizes of the inputs' named dimensions in `scope.slots`, and checks the other sizes. Returns the batch.
Batch bind_inputs(std::span<const ArrayRule> rules, const Scope& scope);

// Writes an output's shape, and returns its rank. `shape` needs room for kMaxRank numbers.
int output_shape(const ArrayRule& rule, Batch batch, const Scope& scope, int64_t* shape);

}  // namespace kilnjit
