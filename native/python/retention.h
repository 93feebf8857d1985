// Keeps arrays alive until the device has run the work that uses them.
//
// torch and CuPy reuse freed device memory only in the order of their current stream, which is enough for most calls.
// It is not enough for pinned memory, for other producers' arrays, or for work on another stream.
#pragma once

#include "core/device_table.h"
#include "python/python.h"

namespace kilnjit {

// Holds `objects` until the work that is now in `stream` has run. If the stream is being captured, it holds them for as
// long as the graph exists. A context must be current.
void retain_until_done(const DeviceTable& table, Ref objects, void* stream);

// Releases the oldest objects if their work has run. Costs one comparison while nothing is held.
void release_finished();

}  // namespace kilnjit
