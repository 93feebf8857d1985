// Opens the CUDA driver, and makes the calls that a launch needs. kilnjit/_devices/cuda/driver.py makes the one-time calls.
#pragma once

#include <cstddef>
#include <string>

#include "core/cuda_abi.h"

namespace kilnjit {

struct Driver {
  cuda::Result (*context_id)(void* context, unsigned long long* id);
  cuda::Result (*context_device)(int* device);
  cuda::Result (*retain_primary)(void** context, int device);
  cuda::Result (*push_context)(void* context);
  cuda::Result (*pop_context)(void** context);
  cuda::Result (*get_attribute)(int* value, int attribute, void* function);
  cuda::Result (*set_attribute)(void* function, int attribute, int value);
  cuda::Result (*pointer_attribute)(void* value, int attribute, void* pointer);
  cuda::Result (*launch)(const cuda::LaunchConfig*, void* function, void** parameters, void** extra);
  cuda::Result (*encode_tiled)(cuda::TensorMap*, int type, unsigned rank, void* data, const uint64_t* shape,
                               const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                               int swizzle, int l2_promotion, int oob_fill);
  cuda::Result (*set_memory)(void* address, unsigned char value, size_t size, void* stream);
  cuda::Result (*error_name)(cuda::Result result, const char** name);
  cuda::Result (*stream_context)(void* stream, void** context);
  cuda::Result (*stream_green_context)(void* stream, void** context);  // It is null before CUDA 12.4.
  cuda::Result (*synchronize_stream)(void* stream);
  cuda::Result (*capture_info)(void* stream, int* status, uint64_t* id, void** graph, void* nodes, size_t* node_count);
  cuda::Result (*exchange_capture_mode)(int* mode);
  cuda::Result (*create_event)(void** event, unsigned flags);
  cuda::Result (*record_event)(void* event, void* stream);
  cuda::Result (*query_event)(void* event);
  cuda::Result (*destroy_event)(void* event);
  cuda::Result (*create_user_object)(void** object, void* data, void (*destroy)(void*), unsigned count, unsigned flags);
  cuda::Result (*graph_retain_user_object)(void* graph, void* object, unsigned count, unsigned flags);
};

// Opens and initialises the driver at its first use. It throws DriverUnavailable if that fails.
const Driver& driver();
bool is_driver_usable();

// Throws DriverError unless `result` is success.
void check(cuda::Result result, const char* action);

// Returns a name such as "CUDA_ERROR_INVALID_VALUE".
std::string status_name(cuda::Result result);

// Returns the graph that `stream` is being captured into, or null.
void* graph_being_captured(void* stream);

// Returns the address at which the device sees host memory, or null if it is not pinned. A context must be current.
void* device_address_of(void* host_address);

bool is_managed_memory(void* address);

constexpr int kAnyDevice = -1;

// Makes a context of `device` current for a scope, and then leaves the thread as it was. The thread's own context is
// kept if it is on that device. With kAnyDevice, any context that the thread already has is kept.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  // This identifies the context that holds the modules. Unlike a context's address, an id is never reused. A green
  // context uses the modules of its device's primary context, so it gives the id of that one.
  unsigned long long id() const { return id_; }
  int device() const { return device_; }

  // If a green context is current, this makes the device's primary context current instead.
  void enter_module_context();

 private:
  unsigned long long id_;
  int device_;
  bool has_pushed_ = false;
  bool is_green_ = false;
};

}  // namespace kilnjit
