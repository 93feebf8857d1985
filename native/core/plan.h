// A plan holds everything about a call that its signature decides. It is made once, and threads share it.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "core/device_table.h"
#include "core/dtype.h"

namespace kilnjit {

// These are the values of Type.kind in kilnjit/_model/signature.py. Only a result can be none, text or status.
enum class Kind : uint8_t {
  pointer,
  tensor,
  integer,
  real,
  complex,
  stream,
  record,
  tensor_map,
  none,
  text,
  status,
  span,
  encoded,
};

// The values of EntryKind in kilnjit/_call/plan.py, which documents them.
enum class EntryKind : uint8_t { plain, launcher, kernel };

// Most of these fields come from Parameter in kilnjit/_call/plan.py, which documents them.
struct Parameter {
  Kind kind = Kind::none;
  Dtype dtype = Dtype::other;
  DtypeSet accepted_dtypes = 0;
  uint32_t size = 0;
  uint32_t align = 1;
  uint32_t rank = 0;
  uint32_t element_size = 0;
  // The packed value starts here in the frame. Plan's constructor sets it. For a field, the constructor is given the
  // offset within the outermost struct.
  uint32_t offset = 0;
  // A struct that is given by its fields is built here. For a pointer, that is not where the argument itself is.
  uint32_t struct_offset = 0;
  uint32_t owner = 0;
  uint8_t bit_offset = 0;
  uint8_t bit_size = 0;
  bool has_fields = false;
  bool is_reference = false;
  bool is_written = false;
  bool takes_stream = false;
  bool takes_text = false;
  bool takes_description = false;
  bool takes_read_only = false;
  bool has_extent = false;
  uint64_t min_size = 0;
  // These are accepted only once Python has compared them with a struct's fields. One that fits leaves the set.
  mutable DtypeSet compared_dtypes = 0;

  bool accepts(Dtype element) const { return accepted_dtypes & bit(element); }
  bool needs_comparing(Dtype element) const {
    return std::atomic_ref(compared_dtypes).load(std::memory_order_relaxed) & bit(element);
  }
  void stop_comparing(Dtype element) const { std::atomic_ref(compared_dtypes) &= ~bit(element); }
};

// A thunk is the generated wrapper through which a host function is called. It takes a pointer to each argument.
using Thunk = void (*)(void** arguments, void* result);

struct Plan {
  Plan(const DeviceTable& device_table, EntryKind called, Parameter returned, std::vector<Parameter> taken,
       const std::vector<Parameter>& fields, Thunk wrapper);

  bool is_plain() const { return entry_kind == EntryKind::plain; }
  bool is_kernel() const { return entry_kind == EntryKind::kernel; }

  // For a plain function, this is the device whose streams and managed memory it may be given.
  const DeviceTable& table;
  EntryKind entry_kind;
  Parameter result;
  // The function's own parameters come first. The fields of their structs follow, starting with those that can hold an
  // array or a stream.
  std::vector<Parameter> parameters;
  size_t argument_count;  // The function has this many parameters.
  size_t slot_count;      // A call keeps state for this many: the function's own, and those first fields.
  Thunk thunk;            // It is null for a kernel.
  int usual_device_type;  // Most arrays have this DLPack device type, and only those can take the fast path.
  size_t packed_size;     // All the packed arguments together take this many bytes.
};

}  // namespace kilnjit
