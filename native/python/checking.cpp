// Helpers for kilnjit.check (kilnjit/_sandbox/check), for work that Python would do too slowly or cannot do at all.
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "python/module_parts.h"

namespace kilnjit {
namespace {

struct Axis {
  long long count;
  long long stride;
  long long source_stride;
};

void copy_axes(char* target, const char* source, size_t itemsize, std::span<const Axis> axes) {
  if (axes.empty()) {
    std::memcpy(target, source, itemsize);
    return;
  }
  const auto [count, stride, source_stride] = axes.front();
  const long long distinct_count = stride == 0 && count > 0 ? 1 : count;
  for (long long index = 0; index < distinct_count; ++index) {
    copy_axes(target + index * stride, source + index * source_stride, itemsize, axes.subspan(1));
  }
}

PyObject* copy_elements(PyObject*, PyObject* args) {
  return guarded([&]() -> PyObject* {
    PyObject *target, *source, *shape, *strides, *source_strides = nullptr;
    Py_ssize_t itemsize;
    if (!PyArg_ParseTuple(args, "OOnOO|O", &target, &source, &itemsize, &shape, &strides, &source_strides))
      return nullptr;
    const std::vector<Ref> counts = items_of(shape);
    const std::vector<Ref> steps = items_of(strides);
    const std::vector<Ref> source_steps = items_of(source_strides ? source_strides : strides);
    std::vector<Axis> axes;
    for (size_t axis = 0; axis < std::min({counts.size(), steps.size(), source_steps.size()}); ++axis) {
      axes.push_back(
          {as_integer(counts[axis].get()), as_integer(steps[axis].get()), as_integer(source_steps[axis].get())});
    }
    copy_axes(static_cast<char*>(as_address(target)), static_cast<char*>(as_address(source)), itemsize, axes);
    Py_RETURN_NONE;
  });
}

PyObject* find_poisoned(PyObject*, PyObject* args) {
  const char *first, *second, *first_element, *second_element;
  Py_ssize_t size, second_size, itemsize, second_itemsize;
  if (!PyArg_ParseTuple(args, "y#y#y#y#", &first, &size, &second, &second_size, &first_element, &itemsize,
                        &second_element, &second_itemsize))
    return nullptr;
  if (size != second_size || itemsize != second_itemsize || itemsize == 0)
    return PyErr_Format(PyExc_ValueError, "the sizes differ");
  Py_ssize_t count = 0;
  Py_ssize_t first_offset = 0;
  for (Py_ssize_t offset = 0; offset + itemsize <= size; offset += itemsize) {
    if (first[offset] != *first_element || std::memcmp(first + offset, first_element, itemsize) != 0) continue;
    if (std::memcmp(second + offset, second_element, itemsize) != 0) continue;
    if (count++ == 0) first_offset = offset;
  }
  return Py_BuildValue("(nn)", count, first_offset);
}

// Keep this layout in sync with kilnjit/_sandbox/check/runs.py.
enum Access : int64_t { kNoAddress, kRead, kWrite, kReadOrWrite };
struct FaultRecord {
  Access access;
  void* address;
};

volatile FaultRecord* fault_record = nullptr;

Access access_of([[maybe_unused]] const ucontext_t& context) {
#ifdef __x86_64__
  constexpr long long kWriteBit = 2;  // In a page fault's error code.
  return context.uc_mcontext.gregs[REG_ERR] & kWriteBit ? kWrite : kRead;
#else
  return kReadOrWrite;
#endif
}

void on_fault(int number, siginfo_t* fault, void* context) {
  if (fault->si_code == SEGV_MAPERR || fault->si_code == SEGV_ACCERR) {
    fault_record->address = fault->si_addr;
    fault_record->access = access_of(*static_cast<ucontext_t*>(context));
  }
  signal(number, SIG_DFL);
  ::raise(number);
}

PyObject* record_faults(PyObject*, PyObject* address) {
  return guarded([&] {
    fault_record = static_cast<FaultRecord*>(as_address(address));
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, nullptr);
    Py_RETURN_NONE;
  });
}

}  // namespace

PyMethodDef checking_functions[] = {
    {"copy_elements", copy_elements, METH_VARARGS,
     "Copy an array's elements, but not the gaps between them, to an array of the same shape. Strides are in bytes."},
    {"find_poisoned", find_poisoned, METH_VARARGS,
     "Count the positions where buffer 1 holds element 1 and buffer 2 holds element 2. Return (count, first offset)."},
    {"record_faults", record_faults, METH_O,
     "Install a SIGSEGV handler that writes the access type and fault address to the given address and re-raises."},
    {}};

}  // namespace kilnjit
