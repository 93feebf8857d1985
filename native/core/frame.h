// Checks the arguments of one call against their parameters, and lays them out as C++ expects them.
#pragma once

#include <optional>
#include <vector>

#include "core/array.h"
#include "core/plan.h"
#include "core/scratch.h"
#include "core/tensor_map.h"
#include "core/torch_tensor.h"

namespace kilnjit {

// For each argument, call the pack_* method that matches the parameter's Kind. Any of them may throw a Refusal.
class Frame {
 public:
  // Flags for the work that an argument still needs once the call's context and stream are known.
  enum Need : uint8_t {
    kHostMemory = 1,      // Host memory in a call that uses a device. It may have to be pinned.
    kOrdering = 2,        // The array's framework has no current stream, so the call's stream must wait for the array.
    kCurrentStream = 4,   // The argument stands for the current stream, whose handle is filled in later.
    kKeepingAlive = 8,    // Keep the Python object alive, or its memory could be reused while the device needs it.
    kManagedMemory = 16,  // Managed memory, which host code may read only once the device has finished.
    kDeviceCopy = 32,     // A struct that a kernel takes by pointer. The struct must be copied to the device.
  };

  explicit Frame(const Plan& plan);
  Frame(const Frame&) = delete;

  // Copies the packed bytes of `other`, which must have the same plan and must outlive this frame.
  void copy_values(const Frame& other);

  // The address of an argument's packed bytes. Callers write numbers here directly, using numbers.h.
  void* packed(size_t index) const { return arguments_[index]; }
  // Where a struct is assembled from a dict or tuple. If `index` names a struct's field, returns that field's address.
  char* struct_bytes(size_t index) const { return scratch_.data() + plan_.parameters[index].struct_offset; }

  // The fast path for a pointer or kilnjit::Tensor parameter. Returns false if anything is unusual or wrong. The caller
  // must then fall back to pack_pointer or pack_tensor, which report any error.
  bool try_pack_torch_tensor(size_t index, const torch::Tensor& tensor, bool allow_strides);

  // The fast path for passing a writable, contiguous host array to a pointer parameter.
  bool try_pack_plain_host_array(size_t index, char* data, Dtype dtype, size_t itemsize);

  void pack_pointer(size_t index, const Array& array, bool allow_strides);
  // Skips the length check, for a value such as a ctypes pointer whose true length is unknown.
  void pack_pointer_of_any_length(size_t index, const Array& array, bool allow_strides);
  // Packs a DLTensor that describes `array`. `room` must hold description_size(array) bytes and outlive the call.
  void pack_description(size_t index, const Array& array, char* room);
  static size_t description_size(const Array& array) {
    return sizeof(dlpack::Tensor) + 2 * array.ndim * sizeof(int64_t);
  }
  void pack_tensor(size_t index, const Array& array);
  void pack_span(size_t index, const Array& array);
  // Packs a struct by value, by copying its bytes from `array`.
  void pack_record(size_t index, const Array& array);
  void pack_tensor_map(size_t index, const TensorMap& map);
  void pack_stream(size_t index, void* stream);
  void pack_current_stream(size_t index);

  // The next two pack a raw address, such as one wrapped in kilnjit.pointer. They check no dtype, layout or length.
  void pack_address(size_t index, void* address);
  void pack_address_of(size_t index, const Array& array);

  // Passes a pointer to the struct that was built at struct_bytes(index).
  void pack_struct_address(size_t index);

  // For a kernel: replaces each host address with the one that the device sees. Refuses unpinned memory.
  void map_host_memory();
  // For a host function: marks pinned host arrays with kKeepingAlive, since the function may have queued a copy that
  // reads them. A context must be current.
  void find_pinned_memory();

  bool has_needs() const { return all_needs_ != 0; }
  bool any_needs(Need need) const { return all_needs_ & need; }
  bool needs(size_t index, Need need) const { return states_[index].needs & need; }
  // Returns the framework that made an array. Valid only for an argument that needs kOrdering.
  Framework producer(size_t index) const { return states_[index].producer; }

  // The index of the device that holds the arrays, or negative if all arrays are on the host.
  int device() const { return device_; }
  FrameworkSet frameworks() const { return frameworks_; }
  // The last stream that was passed to a stream parameter.
  std::optional<void*> stream_argument() const { return stream_argument_; }

  // Calls `use` with an array of pointers to the arguments, substituting `stream` for each current-stream placeholder.
  // Does not modify the frame, because several threads may run one pre-packed call (kilnjit.Step) and share its frame.
  template <class Use>
  auto with_arguments(void* stream, Use&& use) const {
    if (!any_needs(kCurrentStream)) return use(arguments_);
    std::vector<void*> arguments(arguments_, arguments_ + count_);
    for (size_t index = 0; index < count_; ++index) {
      if (needs(index, kCurrentStream)) arguments[index] = &stream;
    }
    return use(arguments.data());
  }

 private:
  struct State {
    uint8_t needs;
    Framework producer;
  };

  void check_array(size_t index, const Array& array, bool allow_strides);
  void check_memory(size_t index, const Array& array);
  void note_device_array(size_t index, const Array& array);
  void note_device(int array_device, Framework framework);
  void note_producer(size_t index, Framework framework);
  void add_need(size_t index, Need need);
  // A pointer in a packed struct may be unaligned.
  using Address [[gnu::aligned(1)]] = void*;
  Address& address_at(size_t index) const { return *static_cast<Address*>(arguments_[index]); }

  const Plan& plan_;
  const size_t count_;
  void** arguments_;
  State* states_;
  int device_ = -1;
  uint8_t all_needs_ = 0;
  FrameworkSet frameworks_ = 0;
  std::optional<void*> stream_argument_;
  // Holds the packed arguments, then a pointer to each, then the State of each.
  Scratch scratch_;
};

}  // namespace kilnjit
