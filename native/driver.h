// The CUDA driver calls that a launch makes. backends/cuda/driver.py makes those that happen once.
#pragma once

#include "cuda_abi.h"
#include "python.h"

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
  cuda::Result (*stream_context)(void* stream, void** context);
  cuda::Result (*stream_green_context)(void* stream, void** context);  // Null before CUDA 12.4.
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

// Opens and initialises the driver on first use. Raises LoadError if there is none.
const Driver& driver();
bool driver_usable();

// Raises LaunchError unless `result` is success.
void check(cuda::Result result, const char* action);

// The graph that `stream` is being captured into, or null.
void* graph_being_captured(void* stream);

// Waits, without the GIL, until all that is in `stream` has run.
void wait_for_stream(void* stream);

// Makes a context of `device` current for a scope, and leaves the thread as it found it. The thread's own
// context is kept if it is on that device, or if `device` is negative, which means any.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  // Says where modules are loaded. Unlike a context's address, it is never reused. A green context is a part of its
  // device's primary context and uses that one's modules, so it has that one's id.
  unsigned long long id() const { return id_; }
  int device() const { return device_; }

  // Makes the context that id() names current, if a green one is.
  void enter_module_context();

 private:
  void push_primary();
  void inspect_current_context();

  unsigned long long id_;
  int device_;
  bool pushed_ = false, is_green_ = false;
};

}  // namespace kilnjit
