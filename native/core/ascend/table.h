// An NPU's kernels are launched by the user's host functions, so its table has no functions.
#pragma once

#include "core/device_table.h"

namespace kilnjit::ascend {

// DLPack has no number for an NPU. kilnjit/_devices/ascend/platform.py has this one too.
inline constexpr DeviceTable table{.name = "ascend", .device_type = -1};

}  // namespace kilnjit::ascend
