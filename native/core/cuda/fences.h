// Fences, which report when the GPU has finished some work. DeviceTable documents these functions.
#pragma once

#include "core/device_table.h"

namespace kilnjit::cuda {

Fence new_fence(void* stream);
bool has_passed(void* handle);
bool is_recording(void* stream);
void beside_recording(void (*work)(void*), void* data);

}  // namespace kilnjit::cuda
