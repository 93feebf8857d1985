// The interface through which the rest of the core uses CUDA.
#pragma once

#include "core/device_table.h"

namespace kilnjit::cuda {

extern const DeviceTable table;

// Needed for CuPy's arrays, which do not record whether their memory is managed.
bool is_managed_memory(void* address);

}  // namespace kilnjit::cuda
