#include "python/op_rules.h"

#include "python/description.h"

namespace kilnjit {
namespace {

// These names are in the same order as the enumerators of Operation and ArgumentRule::Source.
constexpr const char* kOperationNames[] = {
    "number", "slot", "numel", "stride", "alignment", "and", "or", "if", "bucket", "+",   "-",  "*", "//",
    "cdiv",   "%",    "**",    "<<",     ">>",        "&",   "|",  "^",  "min",    "max", "==", "<"};
constexpr const char* kSourceNames[] = {"array",    "scratch",    "passed", "passed_or_default", "read", "written",
                                        "constant", "expression", "tuple",  "tensor_map"};

Expression read_node(PyObject* node) {
  const bool only_names_its_operand = std::strcmp(as_text(attribute(node, "operation").get()), "named") == 0;
  std::vector<Expression> operands = list_field(node, "operands", read_node);
  if (only_names_its_operand) return std::move(operands[0]);
  return {
      .operation = enum_field<Operation>(node, "operation", kOperationNames),
      .index = static_cast<int>(size_field(node, "position")),
      .number = as_integer(attribute(node, "number").get()),
      .operands = std::move(operands),
  };
}

Expression read_expression(PyObject* expression) { return read_node(attribute(expression, "node").get()); }

Dimension read_dimension(PyObject* dimension) {
  return {read_expression(attribute(dimension, "size").get()), flag_field(dimension, "binds")};
}

ArrayRule read_array_rule(PyObject* rule) {
  return {
      .dimensions = list_field(rule, "dimensions", read_dimension),
      .has_batch = flag_field(rule, "has_batch"),
      .has_any_shape = flag_field(rule, "has_any_shape"),
      .has_stride_expression = flag_field(rule, "has_stride_expression"),
      .named_axes = list_field(rule, "named_axes", [](PyObject* axis) { return static_cast<int>(as_integer(axis)); }),
  };
}

ArrayUse read_array_use(PyObject* use) {
  return {
      .dtype = dtype_named(as_text(attribute(use, "dtype").get())),
      .is_written = flag_field(use, "is_written"),
      .is_zeroed = flag_field(use, "is_zeroed"),
      .takes_strides = flag_field(use, "takes_strides"),
  };
}

ScratchRule read_scratch_rule(PyObject* rule) {
  return {
      .dtype = dtype_named(as_text(attribute(rule, "dtype").get())),
      .is_zeroed = flag_field(rule, "is_zeroed"),
      .sizes = list_field(rule, "sizes", read_expression),
  };
}

IntegerParameter read_integer_parameter(PyObject* parameter) {
  IntegerParameter result{size_field(parameter, "position"), size_field(parameter, "slot"), std::nullopt};
  if (const Ref value = optional_field(parameter, "default")) result.default_value = as_integer(value.get());
  return result;
}

ArgumentRule read_argument_rule(PyObject* rule) { return ArgumentRule(rule); }

}  // namespace

ArgumentRule::ArgumentRule(PyObject* description)
    : source(enum_field<Source>(description, "source", kSourceNames)),
      index(size_field(description, "position")),
      constant(attribute(description, "constant")),
      items(list_field(description, "items", read_argument_rule)) {
  if (source == Source::expression) expression = read_expression(attribute(description, "expression").get());
}

Variant::Variant(PyObject* rules)
    : description(Ref::borrow(rules)),
      callable(attribute(rules, "callable")),
      conditions(list_field(rules, "conditions", read_expression)),
      arrays(list_field(rules, "arrays", read_array_use)),
      scratch(list_field(rules, "scratch", read_scratch_rule)),
      arguments(list_field(rules, "arguments", read_argument_rule)),
      keyword_names(optional_field(rules, "keyword_names")),
      returns_result(flag_field(rules, "returns_result")),
      passes_other_arrays(std::ranges::any_of(arguments, &ArgumentRule::is_other_array)) {}

Family::Family(Ref family, std::span<const Array> inputs, int green_sms)
    : description(std::move(family)), device_(inputs[0].device), green_sms_(green_sms) {
  const Ref rules = attribute(description.get(), "rules");
  arrays = list_field(rules.get(), "arrays", read_array_rule);
  parameter_names = list_field(rules.get(), "parameter_names", Ref::borrow);
  integers = list_field(rules.get(), "integers", read_integer_parameter);
  conditions = list_field(rules.get(), "conditions", read_expression);
  key = list_field(rules.get(), "key", read_expression);
  is_tuned = flag_field(rules.get(), "is_tuned");
  are_exact = list_field(rules.get(), "are_exact", is_true);
  uses_alignments = flag_field(rules.get(), "aligned_arrays");
  uses_sms = flag_field(rules.get(), "uses_sms");
  for (const Array& input : inputs) dtypes_.push_back(input.dtype);
}

bool Family::matches(std::span<const Array> inputs, int green_sms) const {
  if (inputs[0].device != device_ || green_sms != green_sms_) return false;
  return std::ranges::equal(dtypes_, inputs, {}, {}, &Array::dtype);
}

const Variant* Family::find(std::span<const int64_t> values) const {
  const auto found = variants_.find(values);
  return found == variants_.end() ? nullptr : &found->second;
}

const Variant& Family::add(std::span<const int64_t> values, Variant variant) {
  return variants_.try_emplace(std::vector(values.begin(), values.end()), std::move(variant)).first->second;
}

void Family::forget_variants() { forgotten_.push_back(std::exchange(variants_, {})); }

}  // namespace kilnjit
