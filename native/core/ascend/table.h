// The DeviceTable for Ascend NPUs. It needs no functions, because the user's host code launches the NPU kernels.
#pragma once

#include "core/device_table.h"

namespace kilnjit::ascend {

// DLPack has no device type for an NPU, so use -1. Keep this in sync with kilnjit/_devices/ascend/platform.py.
inline constexpr DeviceTable table{.name = "ascend", .device_type = -1};

}  // namespace kilnjit::ascend
