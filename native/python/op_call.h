// Runs one call of a kilnjit.Op: checks the arguments, picks a variant (a template instance), allocates the outputs,
// and calls the variant. Some methods are defined in op_arrays.cpp and op_overlaps.cpp.
#pragma once

#include "core/overlap.h"
#include "python/op_rules.h"
#include "python/read_array.h"
#include "python/staging.h"

namespace kilnjit {

// Keep these in sync with kilnjit/_op/rules.py, which rejects a kilnjit.op that exceeds these limits.
constexpr size_t kMaxArrays = 64;
constexpr size_t kMaxValues = 256;

struct VectorArguments {
  PyObject* const* values;
  size_t count;
  PyObject* keyword_names;
};

// Reads `value` into `array`. Returns false for an empty array, and for a non-array such as a raw address or text.
bool try_read_elements(PyObject* value, Array& array, Hold& hold);

inline bool overlap_in_part(const Array& a, const Array& b) { return may_overlap(a, b) && !is_same_view(a, b); }

constexpr int64_t kMaxAlignment = 256;  // The largest alignment that a kilnjit.op's aligned() can test for.

class OpCall {
 public:
  // `self` is the kilnjit.Op, and `op` is its state.
  OpCall(PyObject* self, Operator& op, const VectorArguments& given) : self_(self), op_(op), given_(given) {}
  OpCall(const OpCall&) = delete;
  ~OpCall();

  // Call take_inputs first. Then, unless is_for_jax returns true, call prepare followed by run or bind.
  void take_inputs();
  bool is_for_jax() const;
  void prepare(bool refuses_gradients);
  PyObject* run();
  PyObject* bind();

 private:
  void read(size_t index);
  void find_family(int green_sms);
  [[gnu::cold]] void add_family(int green_sms);
  int count_green_sms() const;
  void take_other_arguments();
  void refuse_gradients() const;
  void fit_sizes();
  void bind_shapes();
  void note_alignments();
  int64_t kind() const;
  void find_variant();
  [[gnu::cold]] void build_variant(std::span<const int64_t> key);
  [[gnu::cold]] void choose_variant(std::span<const int64_t> key);
  void make_outputs();
  void make_scratch();
  void use_contiguous_copy(size_t index);
  void plan_staging();
  bool separate_overlaps();
  bool separate_pair(size_t written, size_t other);
  void refuse_overlaps_with_other_arrays();
  PyObject* find_overlap_with_named(const Array& array, bool is_written) const;
  bool may_have_nested_overlap() const;
  void refuse_nested_overlaps();
  void refuse_overlaps_with_constant(PyObject* constant);
  void refuse_overlaps_with_zeroed(size_t output);
  bool has_work() const;
  void make_arguments();
  void check_grid() const;
  Ref bind_variant(PyObject* callable);
  PyObject* finish(Ref result);
  PyObject* make_argument(const ArgumentRule& rule);
  PyObject* keep(Ref object);

  // Calls `method` on the Python Op. The method must raise an exception.
  template <class... Values>
  [[noreturn, gnu::cold]] void raise_from(const char* method, const char* format, Values... values) const;
  [[noreturn, gnu::cold]] void refuse_array(size_t index, const char* reason, PyObject* detail) const;
  [[noreturn, gnu::cold]] void explain_misfit() const;
  [[gnu::cold]] Ref describe_operands() const;
  [[gnu::cold]] Ref describe_integers() const;

  size_t array_count() const { return op_.array_names.size(); }
  bool has_outputs() const { return array_count() > op_.input_count; }
  bool has_given_elements(size_t index) const { return originals_[index] && counts_[index] > 0; }
  bool is_copied(size_t index) const { return originals_[index] && objects_[index] != originals_[index]; }
  bool will_be_copied(size_t index) const {
    return is_copied(index) || (!variant_->arrays[index].takes_strides && !are_contiguous_[index]);
  }
  const Array& given_array(size_t index) const { return is_copied(index) ? copied_arrays_[index] : arrays_[index]; }
  bool is_given_and_written(size_t index) const {
    return variant_->arrays[index].is_written && has_given_elements(index);
  }
  Bounds given_bounds(size_t index) const;
  Scope scope() { return {arrays_, slots_, alignments_}; }

  PyObject* const self_;
  Operator& op_;
  const VectorArguments given_;
  Family* family_ = nullptr;
  const Variant* variant_ = nullptr;
  std::unique_ptr<Variant> own_variant_;  // A variant that is used for this call only.
  Staging staging_;
  bool may_have_tensors_ = false;
  bool writes_given_array_ = false;
  bool is_skipped_ = false;
  bool passes_container_ = false;
  size_t hold_count_ = 0;
  size_t kept_count_ = 0;
  std::vector<Ref> more_kept_;

  // These arrays are large, so only the items that a call uses are ever initialised.
  PyObject* originals_[kMaxArrays];  // The arrays that the caller passed. Null for an omitted output.
  PyObject* objects_[kMaxArrays];    // The arrays that the function receives: originals, copies or new outputs.
  Array arrays_[kMaxArrays];
  int64_t counts_[kMaxArrays];  // The number of elements of each array that has been read.
  bool are_contiguous_[kMaxArrays];
  int64_t alignments_[kMaxArrays];
  bool is_only_for_this_call_ = false;  // The tuner has checked the variant's results only on this call's data.
  PyObject* scratch_[kMaxArrays];
  Array copied_arrays_[kMaxArrays];  // For each array that was replaced by a contiguous copy, the original.
  PyObject* passed_[kMaxValues];     // The caller's arguments other than the declared arrays. Null if omitted.
  PyObject* arguments_[kMaxValues];
  const Array* argument_arrays_[kMaxValues];
  int64_t slots_[kMaxValues];
  PyObject* kept_[kMaxArrays];
  Hold holds_[4 * kMaxArrays];  // Each read takes a Hold. An array and its contiguous copy may each be read twice.
  int64_t output_sizes_[kMaxArrays * kMaxRank];
};

template <class... Values>
void OpCall::raise_from(const char* method, const char* format, Values... values) const {
  const Untraced untraced;
  if (Ref(PyObject_CallMethod(self_, method, format, values...))) fail("Error", "%R has refused a call.", self_);
  raise_without_frames();
}

}  // namespace kilnjit
