#include "core/plan.h"

#include <algorithm>
#include <utility>

#include "core/dlpack_abi.h"
#include "core/scratch.h"

namespace kilnjit {
namespace {

// Every argument occupies whole words, because an integer of any size is stored as 8 bytes.
constexpr size_t kWord = 8;

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

bool needs_slot(Kind kind) {
  return kind == Kind::pointer || kind == Kind::tensor || kind == Kind::tensor_map || kind == Kind::stream;
}

}  // namespace

Plan::Plan(const DeviceTable& device_table, EntryKind called, Parameter returned, std::vector<Parameter> taken,
           const std::vector<Parameter>& fields, Thunk wrapper)
    : table(device_table),
      entry_kind(called),
      result(returned),
      parameters(std::move(taken)),
      argument_count(parameters.size()),
      slot_count(argument_count),
      thunk(wrapper),
      usual_device_type(is_plain() ? dlpack::kCpu : table.device_type),
      packed_size(0) {
  const auto reserve = [&](size_t size, size_t align) {
    const size_t offset = round_up(packed_size, std::max(align, kWord));
    packed_size = offset + round_up(size, kWord);
    return static_cast<uint32_t>(offset);
  };
  for (Parameter& parameter : parameters) {
    // A pointer's `align` applies to the address that it holds, not to the pointer itself.
    const bool is_pointer = parameter.kind == Kind::pointer;
    parameter.offset = reserve(parameter.size, is_pointer ? kWord : parameter.align);
    parameter.struct_offset = parameter.offset;
    // A C signature might omit the pointed-to struct's alignment, so use the largest supported alignment.
    if (is_pointer && parameter.has_fields) parameter.struct_offset = reserve(parameter.element_size, Scratch::kAlign);
  }
  for (Parameter field : fields) {
    field.offset += parameters[field.owner].struct_offset;
    field.struct_offset = field.offset;
    parameters.push_back(field);
    if (needs_slot(field.kind)) slot_count = parameters.size();
  }
}

}  // namespace kilnjit
