// All that the rest of the core sees of CUDA.
#pragma once

#include "core/device_table.h"

namespace kilnjit::cuda {

extern const DeviceTable table;

// CuPy's arrays do not say this themselves.
bool is_managed_memory(void* address);

}  // namespace kilnjit::cuda
