// Keeps arrays alive until the device has run the work that uses them.
//
// Most calls do not need this, because torch and CuPy reuse freed device memory only for work queued later on their
// current stream. That rule does not protect pinned memory, other libraries' arrays, or work on a different stream.
#pragma once

#include "core/device_table.h"
#include "python/python.h"

namespace kilnjit {

// Holds `objects` until the work now queued in `stream` has run. If the stream is being captured into a graph, holds
// the objects until the graph is destroyed. A device context must be current.
void retain_until_done(const DeviceTable& table, Ref objects, void* stream);

// Releases held objects whose work has finished, oldest first. Costs one comparison if nothing is held.
void release_finished();

}  // namespace kilnjit
