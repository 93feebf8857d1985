// A Plan describes how to check and pack the arguments of one C++ signature. It is built once, and shared by threads.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "core/device_table.h"
#include "core/dtype.h"

namespace kilnjit {

// The values of Type.kind in kilnjit/_model/signature.py. Only a result can be none, text or status.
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

// Most of these fields come from ParameterPlan in kilnjit/_call/plan.py, which documents them.
struct Parameter {
  Kind kind = Kind::none;
  Dtype dtype = Dtype::other;
  DtypeSet accepted_dtypes = 0;
  uint32_t size = 0;
  uint32_t align = 1;
  uint32_t rank = 0;
  uint32_t element_size = 0;
  // The value's offset in the frame (a call's buffer of packed arguments), set by Plan's constructor. For a struct's
  // field, this starts as the offset within the outermost struct, and the constructor converts it to a frame offset.
  uint32_t offset = 0;
  // The offset at which a struct is assembled from its fields. Equals `offset` unless the struct is passed by pointer.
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
  // Array dtypes that Python must still compare with the pointed-to struct's type. A dtype is removed once it passes.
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

  // The type of device that runs the call. A *plain* function (a host function that works on host memory) runs on the
  // CPU. It still has a table here, because it accepts the streams and managed memory of that type of device.
  const DeviceTable& table;
  EntryKind entry_kind;
  Parameter result;
  // First the function's own parameters, then the fields of its struct parameters. Among the fields, those that can
  // hold an array or a stream come first.
  std::vector<Parameter> parameters;
  size_t argument_count;  // The number of the function's own parameters.
  size_t slot_count;      // `argument_count`, plus the number of fields that can hold an array or a stream.
  Thunk thunk;            // Null for a kernel.
  int usual_device_type;  // The DLPack device type that the fast path for torch tensors accepts.
  size_t packed_size;     // The size of all the packed arguments, in bytes.
};

}  // namespace kilnjit
