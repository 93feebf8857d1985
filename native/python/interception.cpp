// Hooks: C functions that stand in for a library's imports, and call Python. See kilnjit/_system/interception.py.
//
// Only one thread's calls reach Python. That thread may hold the GIL while it waits for others, as in an OpenMP loop,
// so a hook on another thread would deadlock if it took the GIL.
#include <array>
#include <atomic>
#include <mutex>
#include <set>

#include "python/module_parts.h"

namespace kilnjit {
namespace {

// One signature serves every function whose arguments are integers, pointers or small structs of those, and fill at
// most eight words. On x86-64 and AArch64, the caller removes the arguments, so surplus ones do no harm.
using Word = unsigned long long;
using Function = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word);
using Words = std::array<Word, 8>;

constexpr size_t kMaxHooks = 64;

struct Hook {
  Function real;
  PyObject* handler;  // May be None.
  bool frees;         // The function frees the address in its first argument.
};

std::array<Hook, kMaxHooks> hooks;
size_t hook_count = 0;

std::atomic<bool> is_active = false;
thread_local bool is_active_here = false;
thread_local bool is_in_handler = false;  // A handler may itself call hooked functions.
std::atomic<size_t> missed_count = 0;

std::mutex addresses_mutex;
std::multiset<Word> lent;
std::vector<Word> returned;

bool take_back(Word address) {
  const std::lock_guard lock(addresses_mutex);
  const auto found = lent.find(address);
  if (found == lent.end()) return false;
  lent.erase(found);
  returned.push_back(address);
  return true;
}

// Returns whether the handler gave a result.
bool call_handler(PyObject* handler, const Words& words, Word& result) {
  is_in_handler = true;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const auto [a, b, c, d, e, f, g, h] = words;
  PyObject* answer = PyObject_CallFunction(handler, "((KKKKKKKK))", a, b, c, d, e, f, g, h);
  const bool has_result = answer && PyLong_Check(answer);
  if (has_result) result = PyLong_AsUnsignedLongLongMask(answer);
  if (!answer) PyErr_WriteUnraisable(handler);
  Py_XDECREF(answer);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  is_in_handler = false;
  return has_result;
}

Word run_hook(const Hook& hook, const Words& words) {
  const bool is_handled = is_active_here && !is_in_handler && hook.handler != Py_None;
  Word result = 0;
  if (hook.frees) {
    if (!take_back(words[0])) return std::apply(hook.real, words);
    if (is_handled) call_handler(hook.handler, words, result);
    return result;
  }
  if (is_handled && call_handler(hook.handler, words, result)) return result;
  if (is_active && !is_active_here) ++missed_count;
  return std::apply(hook.real, words);
}

template <size_t kIndex>
Word entry(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h) {
  return run_hook(hooks[kIndex], {a, b, c, d, e, f, g, h});
}

template <size_t... kIndices>
constexpr std::array<Function, kMaxHooks> entries_for(std::index_sequence<kIndices...>) {
  return {entry<kIndices>...};
}

constexpr auto kEntries = entries_for(std::make_index_sequence<kMaxHooks>());

PyObject* make_hook(PyObject*, PyObject* args) {
  Word real;
  PyObject* handler;
  int frees;
  if (!PyArg_ParseTuple(args, "KOp", &real, &handler, &frees)) return nullptr;
  if (hook_count == kMaxHooks) return PyErr_Format(PyExc_RuntimeError, "all %zu hooks are in use", kMaxHooks);
  hooks[hook_count] = {reinterpret_cast<Function>(real), Py_NewRef(handler), frees != 0};
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(kEntries[hook_count++]));
}

PyObject* activate_hooks(PyObject*, PyObject* flag) {
  is_active = is_active_here = flag == Py_True;
  return PyLong_FromSize_t(missed_count.exchange(0));
}

PyObject* lend_address(PyObject*, PyObject* address) {
  return guarded([&] {
    const std::lock_guard lock(addresses_mutex);
    lent.insert(as_integer(address));
    Py_RETURN_NONE;
  });
}

PyObject* take_returned_addresses(PyObject*, PyObject*) {
  return guarded([] {
    std::vector<Word> addresses;
    {
      const std::lock_guard lock(addresses_mutex);
      addresses.swap(returned);
    }
    return tuple_of(addresses.data(), static_cast<int>(addresses.size())).release();
  });
}

}  // namespace

PyMethodDef interception_functions[] = {
    {"make_hook", make_hook, METH_VARARGS, "Return the address of a C function that stands in for a real one."},
    {"activate_hooks", activate_hooks, METH_O,
     "Start or stop sending this thread's hooked calls to their handlers. Return how many other calls were missed."},
    {"lend_address", lend_address, METH_O, "Have the hooks that free memory report this address, and not free it."},
    {"take_returned_addresses", take_returned_addresses, METH_NOARGS,
     "Return the lent addresses that have been freed since the last call."},
    {}};

}  // namespace kilnjit
