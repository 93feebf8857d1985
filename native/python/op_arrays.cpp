// Defines the methods of OpCall (one call of a kilnjit.Op) that read, check, allocate and copy the call's arrays.
#include "core/call_kind.h"
#include "core/overlap.h"
#include "python/argument_kinds.h"
#include "python/new_array.h"
#include "python/op_call.h"
#include "python/refusal.h"
#include "python/torch_api.h"

namespace kilnjit {
namespace {

// The minimum alignment of a new array in any framework. Keep these in sync with LEAST_ALIGNMENT and
// NEW_DEVICE_ALIGNMENT in kilnjit/_op.
constexpr int64_t kNewHostAlignment = 16;
constexpr int64_t kNewDeviceAlignment = 256;

std::span<const int64_t> shape_of(const Array& array) { return {array.shape, static_cast<size_t>(array.ndim)}; }

// Describes an optional input that was given as None.
Array absent_array() {
  static constexpr int64_t kNoElements = 0;
  Array array{};
  array.shape = &kNoElements;
  array.ndim = 1;
  array.dtype = Dtype::none;
  array.place_on_host();
  return array;
}

}  // namespace

void OpCall::read(size_t index) {
  PyObject* object = objects_[index];
  Array& array = arrays_[index];
  try {
    if (has_last_torch_type(object)) {
      array = read_torch_tensor(object);
      may_have_tensors_ = true;
    } else if (has_last_numpy_type(object)) {
      read_numpy(object, array);
    } else if (object == Py_None) {
      array = absent_array();
    } else {
      may_have_tensors_ = true;
      Hold& hold = holds_[hold_count_++];
      hold.reset();
      if (!read_array(object, exporter_of(object), array, hold)) refuse("type");
    }
    // kExtDev means a device that DLPack has no code for. Read the tensor again through Python, which can identify it.
    if (array.device_type == dlpack::kExtDev && exporter_of(object) == Exporter::torch) {
      Hold& hold = holds_[hold_count_++];
      hold.reset();
      read_array(object, Exporter::unusual, array, hold);
    }
    if (array.ndim > kMaxRank) refuse("rank");
    counts_[index] = array.element_count();
    are_contiguous_[index] = array.is_contiguous();
  } catch (const Refusal& refusal) {
    refuse_array(index, refusal.reason, detail_of(refusal).get());
  }
}

void OpCall::bind_shapes() {
  // Make any contiguous copies first, so that the op's stride expressions use the strides that the function will get.
  for (size_t index = 0; index < array_count(); ++index) {
    const ArrayRule& rule = family_->arrays[index];
    if (!rule.has_stride_expression || !objects_[index]) continue;
    try {
      if (!rule.can_follow_strides(arrays_[index])) use_contiguous_copy(index);
    } catch (const Refusal&) {  // The strides are not whole numbers of elements.
      use_contiguous_copy(index);
    }
  }
  if (family_->uses_alignments) note_alignments();
  const Batch batch = bind_inputs({family_->arrays.data(), op_.input_count}, scope());
  int64_t* sizes = output_sizes_;
  for (size_t index = op_.input_count; index < array_count(); ++index) {
    const int rank = output_shape(family_->arrays[index], batch, scope(), sizes);
    Array& array = arrays_[index];
    if (!objects_[index]) {
      array.shape = sizes;
      array.strides = nullptr;
      array.ndim = rank;
    } else if (!are_equal(shape_of(array), std::span(sizes, rank))) {
      throw Misfit{};
    }
    sizes += rank;
  }
}

// Records each array's alignment, for the op's aligned() expressions. New outputs and copies get the minimum alignment
// of a new array, not their real one, so that an expression has the same value before and after they are allocated.
void OpCall::note_alignments() {
  const int64_t of_new_array = arrays_[0].device < 0 ? kNewHostAlignment : kNewDeviceAlignment;
  for (size_t index = 0; index < array_count(); ++index) {
    const bool is_new = !originals_[index] || is_copied(index);
    const bool may_be_copied = !is_new && !are_contiguous_[index];
    alignments_[index] =
        is_new ? of_new_array : alignment_of(arrays_[index], may_be_copied ? of_new_array : kMaxAlignment);
  }
}

int64_t OpCall::kind() const {
  CallKind kind(true);
  for (size_t index = 0; index < array_count(); ++index) {
    const Array& array = arrays_[index];
    kind.add_shape(array);
    if (!has_given_elements(index)) continue;
    kind.add_layout(array, are_contiguous_[index], static_cast<int>(index));
    for (size_t earlier = 0; earlier < index; ++earlier) {
      if (originals_[earlier] && arrays_[earlier].data == array.data) kind.add_alias(earlier, index);
    }
  }
  ArgumentKinds arguments(kind);
  for (size_t index = 0; index < family_->are_exact.size(); ++index) {
    arguments.add(passed_[index], family_->are_exact[index]);
  }
  return kind.value();
}

[[gnu::noinline]] void OpCall::make_scratch() {
  size_t count = 0;
  for (const ScratchRule& rule : variant_->scratch) {
    int64_t shape[kMaxRank];
    int64_t elements = 1;
    size_t rank = 0;
    for (const Expression& expression : rule.sizes) {
      const int64_t size = shape[rank++] = expression.evaluate(scope());
      if (size < 0 || __builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements)) throw Misfit{};
    }
    PyObject* array = scratch_[count++] = keep(new_array(originals_[0], arrays_[0], {shape, rank}, rule.dtype));
    if (rule.is_zeroed) staging_.zeroed.push_back(Ref::borrow(array));
  }
}

void OpCall::make_outputs() {
  for (size_t index = op_.input_count; index < array_count(); ++index) {
    const Dtype dtype = variant_->arrays[index].dtype;
    if (!objects_[index]) {
      objects_[index] = keep(new_array(originals_[0], arrays_[0], shape_of(arrays_[index]), dtype));
      read(index);
    } else if (arrays_[index].dtype != dtype) {
      refuse_array(index, "output_dtype", own(PyUnicode_FromString(name_of(dtype))).get());
    }
  }
  const size_t count = array_count() - op_.input_count;
  const auto output = [&](size_t number) {
    const size_t index = op_.input_count + number;
    return Py_NewRef(originals_[index] ? originals_[index] : objects_[index]);
  };
  if (count == 0) {
    if (!variant_->returns_result) staging_.outputs = Ref::borrow(Py_None);
    return;
  }
  if (count == 1 && !variant_->returns_result) {
    staging_.outputs = Ref(output(0));
    return;
  }
  staging_.outputs = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t number = 0; number < count; ++number) PyTuple_SET_ITEM(staging_.outputs.get(), number, output(number));
}

[[gnu::noinline]] void OpCall::use_contiguous_copy(size_t index) {
  const Array original = arrays_[index];
  // If the same view is passed twice, share one copy, so that the two parameters still alias each other.
  for (size_t other = 0; other < array_count() && !is_copied(index); ++other) {
    if (is_copied(other) && is_same_view(copied_arrays_[other], original)) objects_[index] = objects_[other];
  }
  if (!is_copied(index)) {
    objects_[index] = keep(new_array(originals_[index], original, shape_of(original), original.dtype));
  }
  copied_arrays_[index] = original;
  read(index);
}

void OpCall::plan_staging() {
  for (size_t index = 0; index < array_count(); ++index) {
    const ArrayUse& use = variant_->arrays[index];
    PyObject* original = originals_[index];
    if (has_given_elements(index)) {
      if (!use.takes_strides && !are_contiguous_[index]) use_contiguous_copy(index);
      if (use.is_written) {
        if (given_array(index).readonly) refuse_array(index, "readonly", Py_None);
        const bool is_strided = is_copied(index) || !are_contiguous_[index];
        if (is_strided && may_overlap_itself(given_array(index))) refuse_array(index, "broadcast", Py_None);
      }
      if (is_copied(index)) {
        staging_.copies.push_back({Ref::borrow(original), Ref::borrow(objects_[index]), use.is_written});
      }
    }
    if (use.is_zeroed) staging_.zeroed.push_back(Ref::borrow(objects_[index]));
  }
}

}  // namespace kilnjit
