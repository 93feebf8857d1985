// The arguments of one call: matched to parameters, checked, and laid out as C++ expects them.
#pragma once

#include <optional>

#include "array.h"
#include "plan.h"
#include "stream.h"

namespace kilnjit {

// The widest alignment that a parameter may ask for. plans.py refuses more.
constexpr size_t kFrameAlign = 128;

// Memory for a frame or a result: on the stack when it is small.
class Scratch {
 public:
  explicit Scratch(size_t size)
      : data_(size <= sizeof small_ ? small_ : static_cast<char*>(operator new (size, std::align_val_t{kFrameAlign}))) {
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != small_) operator delete (data_, std::align_val_t{kFrameAlign});
  }
  char* data() const { return data_; }

 private:
  alignas(kFrameAlign) char small_[2048];
  char* data_;
};

class Frame {
 public:
  explicit Frame(const Plan& plan);
  Frame(const Frame&) = delete;
  ~Frame();

  // Give the arguments by position, then by name, then pack them. All three refuse.
  void take_positional(PyObject* const* values, size_t count);
  void take_keyword(PyObject* name, PyObject* value);
  void pack();

  // Replaces each host address by the one that the device sees, and refuses memory that is not pinned.
  void map_host_memory();

  // Finds which host arrays are pinned, since a host function may leave a copy from them in its stream.
  void note_pinned_memory();

  // Makes `stream` wait for the arrays of producers that have no current stream.
  void order_arrays_before(void* stream);

  // Keeps alive, until the work that is now in `stream` has run, the arrays that their producers would not.
  void retain_arrays(void* stream);

  // Notes that the work goes to a stream that the caller has named. It may not be the arrays' own.
  void note_named_stream(void* stream);

  // A bound call is made at some later time, when nothing that describe() has ordered can be relied on.
  void mark_as_bound() { is_bound_ = true; }

  // Calls `use` with a pointer to each argument, those that stand for the current stream being `stream`.
  // Threads share the frame of a bound call, so it is not written to.
  template <class Use>
  auto with_arguments(void* stream, Use&& use) const {
    if (!has(kCurrentStream)) return use(arguments_);
    std::vector<void*> arguments(arguments_, arguments_ + count_);
    for (size_t i = 0; i < started_; ++i)
      if (slots_[i].pending & kCurrentStream) arguments[i] = &stream;
    return use(arguments.data());
  }

  // What is left to do for an argument once the context and the stream are known.
  enum Pending : uint8_t {
    kNothing = 0,
    kHostMemory = 1,
    kUnordered = 2,
    kCurrentStream = 4,
    kUnprotected = 8,  // Its memory could be reused while the device still needs it.
    kManaged = 16,
  };
  bool has(Pending pending) const { return pending_ & pending; }

  PyObject* value(int index) const { return index < 0 ? nullptr : slots_[index].value; }
  const char* packed(size_t index) const { return static_cast<const char*>(arguments_[index]); }
  int traverse(visitproc visit, void* arg) const;

  int device = -1;  // Of the arrays, or negative if none is on a device.
  Frameworks frameworks = 0;
  std::optional<void*> stream_argument;  // The last stream that was passed to a stream parameter.

 private:
  struct Slot {
    PyObject* value;  // Borrowed.
    uint8_t pending;
    Framework framework;  // Set along with kUnordered.
    Hold hold;

    void start() { pending = kNothing, hold.reset(); }
  };

  bool pack_usual(const Parameter& parameter, PyObject* value, void* out);
  void warn_of_dtype(const Parameter& parameter, Dtype dtype);
  bool pack_usual_tensor(const Parameter& parameter, PyObject* value, void* out);
  void pack_map(PyObject* value, void* out);
  void note_producer(Framework framework, Slot& slot);
  void pack_one(const Parameter& parameter, Slot& slot, void* out);
  Exporter exporter_for(PyObject* value) const;
  void* address_for(const Parameter& parameter, Slot& slot);
  void* raw_address(PyObject* value, Slot& slot);
  void pack_tensor(const Parameter& parameter, Slot& slot, int64_t* out);
  void pack_record(const Parameter& parameter, Slot& slot, void* out);
  void* admit(const Parameter& parameter, const Array& array, Slot& slot, bool any_strides);
  void note_origin(const Array& array, Slot& slot);
  void note_device(int array_device, Framework framework);
  void defer(Slot& slot, Pending pending);

  const Plan& plan_;
  const size_t count_;
  Scratch scratch_;
  void** const arguments_;
  Slot* const slots_;
  uint8_t pending_ = kNothing;
  bool is_bound_ = false, on_other_stream_ = false;
  size_t started_ = 0;  // Slots from here on have only their value.
};

}  // namespace kilnjit
