// The rules for running an operator, which Python derives from the arguments of kilnjit.op(). A *variant* is one
// template instance of the operator's C++ function. kilnjit/_op/rules.py documents the fields.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "core/shapes.h"
#include "python/python.h"

namespace kilnjit {

// Where the value of one argument comes from.
struct ArgumentRule {
  enum class Source : uint8_t {
    array,
    scratch,
    passed,
    passed_or_default,
    read,
    written,
    constant,
    expression,
    tuple,
    tensor_map,
  };

  explicit ArgumentRule(PyObject* description);

  bool is_other_array() const { return source == Source::read || source == Source::written; }
  bool is_passed() const { return is_other_array() || source == Source::passed || source == Source::passed_or_default; }

  Source source;
  size_t index;
  Ref constant;
  Expression expression;
  std::vector<ArgumentRule> items;
};

struct ArrayUse {
  Dtype dtype;
  bool is_written;
  bool is_zeroed;
  bool takes_strides;
};

struct ScratchRule {
  Dtype dtype;
  bool is_zeroed;
  std::vector<Expression> sizes;
};

struct Variant {
  explicit Variant(PyObject* rules);

  Ref description;
  Ref callable;
  std::vector<Expression> conditions;
  std::vector<ArrayUse> arrays;
  std::vector<ScratchRule> scratch;
  std::vector<ArgumentRule> arguments;
  Ref keyword_names;  // Empty for a host function.
  bool returns_result;
  bool passes_other_arrays;  // The caller may pass arrays that have no declared shape.
};

struct IntegerParameter {
  size_t index;
  size_t slot;
  std::optional<int64_t> default_value;
};

class Family {
 public:
  // `family` is the Python Family (kilnjit/_op/family.py): an Op's rules for one set of input dtypes and one device.
  Family(Ref family, std::span<const Array> inputs, int green_sms);

  bool matches(std::span<const Array> inputs, int green_sms) const;
  // Returns the variant for these values of the `key` expressions, or null if none has been added.
  const Variant* find(std::span<const int64_t> values) const;
  // Stores and returns the variant. If another thread already added a variant for `values`, returns that one instead.
  const Variant& add(std::span<const int64_t> values, Variant variant);
  // Hides the existing variants from `find`. They are not freed, since a running call may still be using one.
  void forget_variants();

  Ref description;
  std::vector<ArrayRule> arrays;
  std::vector<Ref> parameter_names;
  std::vector<IntegerParameter> integers;
  std::vector<Expression> conditions;
  std::vector<Expression> key;
  bool is_tuned;
  std::vector<bool> are_exact;
  bool uses_alignments;
  bool uses_sms;
  const DeviceTable* table = nullptr;  // Set only if `uses_sms` is true.

 private:
  struct KeyOrder {
    using is_transparent = void;
    bool operator()(std::span<const int64_t> a, std::span<const int64_t> b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };

  using Variants = std::map<std::vector<int64_t>, Variant, KeyOrder>;

  std::vector<Dtype> dtypes_;
  int device_;
  int green_sms_;
  Variants variants_;
  std::list<Variants> forgotten_;
};

// The state of one kilnjit.Op. Families and variants live as long as the Op, so a running call can point to them.
struct Operator {
  std::vector<Ref> array_names;  // The inputs come first, and then the outputs.
  size_t input_count;
  std::vector<std::unique_ptr<Family>> families;
};

}  // namespace kilnjit
