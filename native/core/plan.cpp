#include "core/plan.h"

#include <algorithm>
#include <utility>

#include "core/dlpack_abi.h"

namespace kilnjit {
namespace {

// Every argument takes whole words, because an integer of any size is stored as 8 bytes.
constexpr size_t kWord = 8;

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

int usual_device_type_of(Target target) {
  switch (target) {
    case Target::host: return dlpack::kCpu;
    case Target::npu_host: return 0;  // DLPack cannot tell an NPU from other devices, so nothing matches.
    default: return dlpack::kCuda;
  }
}

}  // namespace

Plan::Plan(Target called, Parameter returned, std::vector<Parameter> taken, Thunk wrapper)
    : target(called),
      result(returned),
      parameters(std::move(taken)),
      thunk(wrapper),
      usual_device_type(usual_device_type_of(called)),
      required_count(parameters.size()),
      packed_size(0) {
  for (Parameter& parameter : parameters) {
    // A pointer's `align` is about the address that it holds, and not about its own place.
    const size_t align = parameter.kind == Kind::pointer ? kWord : std::max<size_t>(parameter.align, kWord);
    parameter.offset = static_cast<uint32_t>(round_up(packed_size, align));
    packed_size = parameter.offset + round_up(parameter.size, kWord);
  }
  while (required_count > 0 && parameters[required_count - 1].kind == Kind::stream) --required_count;
}

}  // namespace kilnjit
