#include "python/refusal.h"

namespace kilnjit {
namespace {

struct RefusalWithObject : Refusal {
  RefusalWithObject(const char* why, Ref object) : Refusal(why), detail(std::move(object)) {}
  Ref detail;
};

}  // namespace

Ref detail_of(const Refusal& refusal) {
  if (const auto* with_object = dynamic_cast<const RefusalWithObject*>(&refusal)) {
    return Ref::borrow(with_object->detail.get());
  }
  if (refusal.text) return own(PyUnicode_FromString(refusal.text));
  const auto& numbers = refusal.numbers;
  if (numbers.empty()) return Ref::borrow(Py_None);
  if (numbers.size() == 1) return own(PyLong_FromLongLong(numbers[0]));
  return tuple_of(numbers.data(), static_cast<int>(numbers.size()));
}

void refuse_with_object(const char* reason, Ref detail) { throw RefusalWithObject(reason, std::move(detail)); }

void refuse_with_exception(const char* reason) { refuse_with_object(reason, take_exception()); }

void raise_refusal(PyObject* callee, const Refusal& refusal, PyObject* value) {
  raise(call_imported(modules::kRefusals, "argument_error", "OsiOO", callee, refusal.reason, refusal.index,
                      value ? value : Py_None, detail_of(refusal).get()));
}

}  // namespace kilnjit
