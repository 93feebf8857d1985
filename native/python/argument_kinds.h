// Computes a CallKind, a hash that similar calls share, from Python arguments. The autotuner treats such calls alike.
#pragma once

#include "core/call_kind.h"
#include "python/python.h"

namespace kilnjit {

class ArgumentKinds {
 public:
  explicit ArgumentKinds(CallKind& kind) : kind_(kind) {}

  // `value` is null for an omitted argument. Similar integers give the same hash, unless `is_exact` is set.
  void add(PyObject* value, bool is_exact, int depth = 0);

 private:
  void add_integer(PyObject* integer, bool is_exact);
  void add_container(PyObject* container, int depth);
  bool try_add_array(PyObject* value);
  bool try_add_tensor(PyObject* tensor);  // The fast path for torch.
  void add_array(const Array& array);

  static constexpr size_t kMaxAliases = 64;
  CallKind& kind_;
  size_t array_count_ = 0;
  const char* addresses_[kMaxAliases];
};

}  // namespace kilnjit
