// Makes the driver calls that only some operators need. Each function is looked up at its first use.
#pragma once

#include <cstddef>

namespace kilnjit {

// Returns the number of multiprocessors of the green context that runs a stream's work, or 0 if none does.
int green_multiprocessor_count(int device, void* stream);

// Copies between pageable host memory and the device, in the order of a stream. A context must be current.
void copy_in_stream(void* to, const void* from, size_t size, void* stream);

}  // namespace kilnjit
