// Evaluates the integer expressions that a user gives to `kilnjit.op`, with Python's semantics but in 64 bits.
#pragma once

#include <vector>

#include "core/array.h"
#include "core/errors.h"

namespace kilnjit {

// The operations of Node in kilnjit/_op/expressions.py, except those that the Python code has already replaced.
enum class Operation : uint8_t {
  number,
  slot,
  numel,
  stride,
  alignment,
  logical_and,
  logical_or,
  choice,  // Operands: a condition, the value if it is true, and the value if it is false.
  bucket,
  add,
  subtract,
  multiply,
  floor_divide,
  ceil_divide,
  modulo,
  power,
  shift_left,
  shift_right,
  bit_and,
  bit_or,
  bit_xor,
  minimum,
  maximum,
  equal,
  less,
};

// Thrown if a call's arguments break the rules given to `kilnjit.op`. Python repeats the checks to build the message.
struct Misfit {};

// The inputs of an expression. `slots` holds the values of the named dimensions and of the integer arguments.
struct Scope {
  Array* arrays;
  int64_t* slots;
  const int64_t* alignments = nullptr;  // In bytes, for each array. Only Operation::alignment reads these.
};

struct Expression {
  Operation operation = Operation::number;
  int index = 0;       // An index into Scope::slots or Scope::arrays.
  int64_t number = 0;  // A literal's value, or the axis of a stride.
  std::vector<Expression> operands;

  // Throws Misfit on overflow, on division by zero, and wherever Python's result would not be an integer.
  int64_t evaluate(const Scope& scope) const {
    if (operation == Operation::slot) return scope.slots[index];
    return operation == Operation::number ? number : compute(scope);
  }

 private:
  int64_t compute(const Scope& scope) const;
};

// No array of a `kilnjit.op` may have more dimensions than this.
constexpr int kMaxRank = 64;

}  // namespace kilnjit
