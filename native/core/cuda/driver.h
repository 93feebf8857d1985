// Opens the CUDA driver and manages its contexts. One-time work is done from Python: kilnjit/_devices/cuda/driver.py.
#pragma once

#include <cstddef>

#include "core/cuda/abi.h"
#include "core/device_table.h"

namespace kilnjit::cuda {

constexpr const char* kName = "cuda";

struct Driver {
  Result (*context_id)(void* context, unsigned long long* id);
  Result (*context_device)(int* device);
  Result (*retain_primary)(void** context, int device);
  Result (*push_context)(void* context);
  Result (*pop_context)(void** context);
  Result (*get_attribute)(int* value, int attribute, void* function);
  Result (*set_attribute)(void* function, int attribute, int value);
  Result (*pointer_attribute)(void* value, int attribute, void* pointer);
  Result (*launch)(const LaunchConfig*, void* function, void** parameters, void** extra);
  Result (*encode_tiled)(TensorMap*, int type, unsigned rank, void* data, const uint64_t* shape,
                         const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                         int swizzle, int l2_promotion, int oob_fill);
  Result (*set_memory)(void* address, unsigned char value, size_t size, void* stream);
  Result (*error_name)(Result result, const char** name);
  Result (*stream_context)(void* stream, void** context);
  Result (*copy)(void* to, const void* from, size_t size, void* stream);
  Result (*synchronize_stream)(void* stream);
  Result (*capture_info)(void* stream, int* status, uint64_t* id, void** graph, void* nodes, size_t* node_count);
  Result (*exchange_capture_mode)(int* mode);
  Result (*create_event)(void** event, unsigned flags);
  Result (*record_event)(void* event, void* stream);
  Result (*query_event)(void* event);
  Result (*destroy_event)(void* event);
  Result (*create_user_object)(void** object, void* data, void (*destroy)(void*), unsigned count, unsigned flags);
  Result (*graph_retain_user_object)(void* graph, void* object, unsigned count, unsigned flags);
  // The next two are null before CUDA 12.4.
  Result (*stream_green_context)(void* stream, void** context);
  Result (*green_resource)(void* green_context, Resource* resource, int type);
};

// Opens and initialises the driver on first use. Throws DeviceUnavailable if that fails.
const Driver& driver();
bool is_driver_usable();

void check(Result result, const char* action);

// Returns the stream's green context (a context limited to some of the GPU's multiprocessors), or null.
void* green_context_of(void* stream);

// Implements DeviceTable::enter. A green context shares the kernels loaded in its device's primary context, so the
// result has the primary context's id. With `for_loading`, the primary context is made current instead of a green one.
Context enter_context(int device, bool for_loading);
void leave_context();

}  // namespace kilnjit::cuda
