// Matches the Python arguments of one call to their parameters, reads them, and packs them into a Frame. Some methods
// are defined in struct_fields.cpp, element_check.cpp and argument_arrays.cpp.
#pragma once

#include <functional>
#include <span>

#include "core/frame.h"
#include "python/plan.h"
#include "python/read_array.h"
#include "python/torch_tensors.h"

namespace kilnjit {

// Says whether the value may be a Struct (kilnjit/_call/results.py): a bytes subclass that remembers its C++ type.
inline bool is_returned_struct(PyObject* value) { return PyBytes_Check(value) && !PyBytes_CheckExact(value); }

class Arguments {
 public:
  explicit Arguments(const PythonPlan& plan);
  Arguments(const Arguments&) = delete;
  ~Arguments();

  // Call these in order, with take_keyword once for each keyword. All three may throw a Refusal.
  void take_positional(PyObject* const* values, size_t count);
  void take_keyword(PyObject* name, PyObject* value);
  void pack();

  // Lets a kilnjit.op supply arrays that it has already read, and whose strides it has checked, to avoid reading twice.
  // `arrays` has one item, possibly null, for each argument. It has no items for struct fields.
  void use_arrays(const Array* const* arrays) { known_arrays_ = arrays; }

  // Tells torch which tensors the call may write. Throws if autograd or a tracer would need to record the call.
  void inform_torch() const { tensors_.before_call(); }

  // Calls `visit` with each value that is passed by address, and so may be an array.
  using ArrayVisitor = std::function<void(PyObject* array, size_t index, bool is_written)>;
  void for_each_array(const ArrayVisitor& visit) const;

  // Calls `visit` with each array that was packed by copying its elements, and with the copy. Needs mark_as_bound.
  using CopyVisitor = std::function<void(PyObject* array, size_t index, std::span<char> copy)>;
  void for_each_copy(const CopyVisitor& visit) const;

  // Checks the element type of an array whose memory is supplied only after packing, such as an XLA buffer.
  void check_deferred(size_t index, const Array& array);

  // Makes `stream` wait until the arrays are ready. Skips torch, CuPy and JAX arrays, which need no such wait.
  void order_arrays_before(void* stream);

  // Records that the caller chose `stream` explicitly, so it may differ from the current stream of torch or CuPy.
  void note_named_stream(void* stream);

  // Keeps arrays alive until the work now queued in `stream` has run, if their memory could be reused before then.
  void retain_arrays(void* stream);

  // Marks the call as bound: packed now, and run later. Packing a DLPack array makes the default stream wait for the
  // array. A bound call is packed only once, so it must repeat that wait at each run. Call this before `pack`.
  void mark_as_bound() { is_bound_ = true; }

  // Prepares a bound call's structs for another run. Updates each field that was given as kilnjit.CURRENT_STREAM. Also
  // snapshots the structs again, so that only this run's changes are written back.
  void renew_structs() {
    if (written_structs_ || (count_ > plan_.argument_count && frame_.any_needs(Frame::kCurrentStream))) [[unlikely]]
      renew_struct_bytes();
  }

  // Copies to the device each struct that a kernel takes by pointer. All arguments must have been packed.
  void copy_structs_to_device();

  // For each struct that was passed as a dict, copies the function's changes back into the dict.
  void write_structs_back() const;

  // Returns the value of an argument or a field, or null if it was left out or the index is negative.
  PyObject* value(int index) const;
  int traverse(visitproc visit, void* arg) const;

  Frame& frame() { return frame_; }

 private:
  bool try_pack_common(size_t index);
  bool try_pack_known_array(size_t index, const Array& array);
  void note_array(size_t index, PyObject* array);
  Use use_of(size_t index) const;
  void for_each_encoded_array(size_t index, const ArrayVisitor& visit) const;
  void pack_numpy_pointer(size_t index);
  void pack_any(size_t index);
  void pack_default(size_t index);
  void pack_number(size_t index, PyObject* value, void* out);
  void pack_span(size_t index);
  void pack_encoded(size_t index);
  void pack_pointer(size_t index);
  void pack_raw_address(size_t index, PyObject* value);
  bool try_pack_description(size_t index, PyObject* value, Exporter exporter, Array& array);
  bool is_ctypes_pointer(size_t index, Exporter exporter) const;
  void pack_tensor(size_t index);
  void pack_record(size_t index);
  void pack_stream(size_t index);
  PyObject* converted(size_t index, PyObject* value);
  PyObject* keep(Ref object);

  bool try_pack_struct(size_t index);
  void pack_fields(size_t index, PyObject* value);
  void pack_fields_by_name(size_t index, PyObject* dict);
  void pack_fields_in_order(size_t index, PyObject* sequence);
  void pack_field(size_t index, PyObject* value);
  void pack_number_field(size_t index, PyObject* value);
  void pack_whole_field(size_t index, PyObject* value);
  void pack_initializer(size_t index);
  void resolve_stream_fields();
  void renew_struct_bytes();
  Ref struct_snapshot(size_t index) const;

  Exporter exporter_for(PyObject* value) const { return kilnjit::exporter_for(value, plan_.table); }
  Hold& hold_for(size_t index);
  Array read_or_refuse(size_t index, PyObject* value, Exporter exporter);
  void check_elements(size_t index, PyObject* value, const Array& array) {
    if (plan_.parameters[index].needs_comparing(array.dtype)) [[unlikely]]
      compare_elements(index, value, array);
  }
  void check_returned_struct(size_t index, PyObject* value, const Array& array) {
    if (is_returned_struct(value) && plan_.details[index].check_elements) [[unlikely]]
      compare_new_elements(index, value, array);
  }
  void compare_elements(size_t index, PyObject* value, const Array& array);
  void compare_new_elements(size_t index, PyObject* value, const Array& array);

  const PythonPlan& plan_;
  const size_t count_;
  PyObject** values_;  // Borrowed references for arguments. Owned ones for struct fields, whose dict can change.
  Hold* holds_;
  size_t hold_count_ = 0;  // The number of Holds initialised so far. Most arguments need no Hold to stay alive.
  Ref kept_;               // A list of converted arguments, created on first use.
  Ref refused_field_;      // The value of the field that was refused.
  Ref written_structs_;    // A list of (index, bytes before the call) for the structs to write back.
  Ref copied_fields_;      // In a bound call, a list of (index, array) for the fields copied from arrays.
  const Array* const* known_arrays_ = nullptr;
  bool is_bound_ = false;
  bool uses_other_stream_ = false;
  TorchTensors tensors_;
  Scratch scratch_;  // Holds the values, and then the Holds.
  Frame frame_;
};

}  // namespace kilnjit
