#include "core/expression.h"

#include <algorithm>
#include <bit>

namespace kilnjit {
namespace {

constexpr int kValueBits = 63;

void require(bool condition) {
  if (!condition) throw Misfit{};
}

int64_t multiply(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product));
  return product;
}

int64_t divide(int64_t a, int64_t b, bool rounds_up) {
  require(b != 0);
  if (b == -1) return multiply(a, -1);
  const int64_t quotient = a / b;
  if (a % b == 0) return quotient;
  const bool is_negative = (a < 0) != (b < 0);
  if (rounds_up) return is_negative ? quotient : quotient + 1;
  return is_negative ? quotient - 1 : quotient;
}

// As in Python, the result has the divisor's sign.
int64_t modulo(int64_t a, int64_t b) {
  require(b != 0);
  if (b == -1) return 0;
  const int64_t remainder = a % b;
  return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

int64_t power(int64_t base, int64_t exponent) {
  require(exponent >= 0);
  int64_t result = 1;
  while (exponent > 0) {
    if (exponent % 2 == 1) result = multiply(result, base);
    exponent /= 2;
    if (exponent > 0) base = multiply(base, base);
  }
  return result;
}

int64_t shift_left(int64_t value, int64_t bits) {
  require(bits >= 0);
  if (value == 0) return 0;
  require(bits <= kValueBits);
  const int64_t shifted = value << bits;
  require(shifted >> bits == value);
  return shifted;
}

int64_t bucket(int64_t value) {
  if (value <= 1) return 1;
  return shift_left(1, std::bit_width(static_cast<uint64_t>(value - 1)));
}

int64_t stride(const Array& array, int64_t axis) {
  if (axis < 0) axis += array.ndim;
  require(axis >= 0 && axis < array.ndim);
  int64_t strides[kMaxRank];
  array.element_strides(strides);
  return strides[axis];
}

int64_t apply(Operation operation, int64_t a, int64_t b) {
  int64_t result;
  using enum Operation;
  switch (operation) {
    case add: require(!__builtin_add_overflow(a, b, &result)); return result;
    case subtract: require(!__builtin_sub_overflow(a, b, &result)); return result;
    case multiply: return kilnjit::multiply(a, b);
    case floor_divide: return divide(a, b, false);
    case ceil_divide: return divide(a, b, true);
    case modulo: return kilnjit::modulo(a, b);
    case power: return kilnjit::power(a, b);
    case shift_left: return kilnjit::shift_left(a, b);
    case shift_right: require(b >= 0); return a >> std::min<int64_t>(b, kValueBits);
    case bit_and: return a & b;
    case bit_or: return a | b;
    case bit_xor: return a ^ b;
    case minimum: return std::min(a, b);
    case maximum: return std::max(a, b);
    case equal: return a == b;
    default: return a < b;
  }
}

}  // namespace

int64_t Expression::compute(const Scope& scope) const {
  if (operation == Operation::numel) return scope.arrays[index].element_count();
  if (operation == Operation::stride) return stride(scope.arrays[index], number);
  if (operation == Operation::alignment) return scope.alignments[index];
  const int64_t first = operands[0].evaluate(scope);
  switch (operation) {
    case Operation::logical_and: return first ? operands[1].evaluate(scope) : first;
    case Operation::logical_or: return first ? first : operands[1].evaluate(scope);
    case Operation::choice: return operands[first ? 1 : 2].evaluate(scope);
    case Operation::bucket: return bucket(first);
    default: return apply(operation, first, operands[1].evaluate(scope));
  }
}

}  // namespace kilnjit
