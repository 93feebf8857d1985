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

// The caller packs each argument by its index, with the method for its parameter's kind. Each may throw a Refusal.
class Frame {
 public:
  // An argument may need more work once the call's context and stream are known. These flags say which.
  enum Need : uint8_t {
    kHostMemory = 1,      // Host memory in a call that uses a device. It may have to be pinned.
    kOrdering = 2,        // Its producer has no current stream, so it must be asked to make the call's stream wait.
    kCurrentStream = 4,   // A placeholder for the current stream.
    kKeepingAlive = 8,    // Its memory could be reused while the device still needs it.
    kManagedMemory = 16,  // Managed memory, which host code may read only once the device has finished.
    kDeviceCopy = 32,     // A struct in this frame that a kernel takes by pointer.
  };

  explicit Frame(const Plan& plan);
  Frame(const Frame&) = delete;

  // Copies the packed bytes of another frame of the same plan. That frame must outlive this one.
  void copy_values(const Frame& other);

  // Where an argument's bytes go. Numbers are written here with the functions of numbers.h.
  void* packed(size_t index) const { return arguments_[index]; }
  // Where a struct given by its fields is built. For a field, its place within that struct.
  char* struct_bytes(size_t index) const { return scratch_.data() + plan_.parameters[index].struct_offset; }

  // The fast path for a pointer or a kilnjit::Tensor. Returns false if anything is unusual or wrong. The caller must
  // then use pack_pointer or pack_tensor, which report what is wrong.
  bool try_pack_torch_tensor(size_t index, const torch::Tensor& tensor, bool allow_strides);

  // The fast path for a pointer that gets a writable, contiguous host array.
  bool try_pack_plain_host_array(size_t index, char* data, Dtype dtype, size_t itemsize);

  void pack_pointer(size_t index, const Array& array, bool allow_strides);
  // Skips the length check, for a value such as a ctypes pointer whose true length is unknown.
  void pack_pointer_of_any_length(size_t index, const Array& array, bool allow_strides);
  // The parameter is a DLTensor. `room` needs description_size(array) bytes, and must outlive the call.
  void pack_description(size_t index, const Array& array, char* room);
  static size_t description_size(const Array& array) {
    return sizeof(dlpack::Tensor) + 2 * array.ndim * sizeof(int64_t);
  }
  void pack_tensor(size_t index, const Array& array);
  void pack_span(size_t index, const Array& array);
  // The array holds the bytes of one struct.
  void pack_record(size_t index, const Array& array);
  void pack_tensor_map(size_t index, const TensorMap& map);
  void pack_stream(size_t index, void* stream);
  void pack_current_stream(size_t index);

  // These two pack a raw address, such as one in kilnjit.pointer. They check only its alignment.
  void pack_address(size_t index, void* address);
  void pack_address_of(size_t index, const Array& array);

  // Passes a pointer to the struct that was built at struct_bytes(index).
  void pack_struct_address(size_t index);

  // For a kernel: replaces each host address with the one that the device sees. Refuses unpinned memory.
  void map_host_memory();
  // For a host function: marks pinned host arrays to be kept alive, since the function may have queued a copy from
  // them. A context must be current.
  void find_pinned_memory();

  bool has_needs() const { return all_needs_ != 0; }
  bool any_needs(Need need) const { return all_needs_ & need; }
  bool needs(size_t index, Need need) const { return states_[index].needs & need; }
  // Returns the framework that made an array. Valid only for an argument that needs kOrdering.
  Framework producer(size_t index) const { return states_[index].producer; }

  // The device of the arrays, or negative if all of them are on the host.
  int device() const { return device_; }
  FrameworkSet frameworks() const { return frameworks_; }
  // The last stream that was passed to a stream parameter.
  std::optional<void*> stream_argument() const { return stream_argument_; }

  // Calls `use` with a pointer to each argument, with `stream` in place of each current-stream placeholder. Threads
  // share a step's frame, so this must not write to it.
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
