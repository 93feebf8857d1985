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
};

// Opens and initialises the driver on first use. Raises LoadError if there is none.
const Driver& driver();
bool driver_usable();

// Raises LaunchError unless `result` is success.
void check(cuda::Result result, const char* action);

// Makes a context of `device` current for a scope, and leaves the thread as it found it. The thread's own
// context is kept if it is on that device, or if `device` is negative, which means any.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

  unsigned long long id() const { return id_; }  // Unlike a context's address, never reused.
  int device() const { return device_; }

 private:
  void push_primary();

  unsigned long long id_;
  int device_;
  bool pushed_ = false;
};

}  // namespace kilnjit
