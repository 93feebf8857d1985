// Lists every Python module that kilnjit._core imports. tests/test_layers.py reads this list.
#pragma once

namespace kilnjit {

struct Module {
  const char* name;
};

namespace modules {

constexpr Module kDevices{"kilnjit._devices"};
constexpr Module kErrors{"kilnjit.errors"};
constexpr Module kExporters{"kilnjit._call.exporters"};
constexpr Module kForwardAd{"torch.autograd.forward_ad"};
constexpr Module kGc{"gc"};
constexpr Module kLog{"kilnjit._system.log"};
constexpr Module kOutputs{"kilnjit._call.outputs"};
constexpr Module kRefusals{"kilnjit._call.refusals"};
constexpr Module kTracers{"kilnjit._call.tracers"};

}  // namespace modules
}  // namespace kilnjit
