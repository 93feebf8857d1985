// A hash table from symbols to values. std::unordered_map is too slow for the pruner's millions of look-ups.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace kilnjit::pruner {

// A Symbol is a (scope, name) pair. All declarations of one name in one scope share a Symbol.
using Symbol = uint64_t;

template <class Value>
class SymbolMap {
 public:
  // The reference stays valid until another symbol is added.
  Value& operator[](Symbol key) {
    if (size_ > slots_.size() / 2) grow();
    Slot& slot = slots_[index_of(key)];
    if (slot.key == kFree) ++size_;
    slot.key = key;
    return slot.value;
  }

  const Value* find(Symbol key) const {
    const Slot& slot = slots_[index_of(key)];
    return slot.key == kFree ? nullptr : &slot.value;
  }

 private:
  static constexpr Symbol kFree = UINT64_MAX;
  struct Slot {
    Symbol key = kFree;
    Value value = {};
  };

  size_t index_of(Symbol key) const {
    const size_t mask = slots_.size() - 1;
    size_t index = (key * 0x9e3779b97f4a7c15) >> 36 & mask;  // Fibonacci hashing.
    while (slots_[index].key != key && slots_[index].key != kFree) index = (index + 1) & mask;
    return index;
  }

  void grow() {
    for (Slot& slot : std::exchange(slots_, std::vector<Slot>(slots_.size() * 4))) {
      if (slot.key != kFree) slots_[index_of(slot.key)] = std::move(slot);
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(1 << 12);  // Its size is a power of two.
  size_t size_ = 0;
};

}  // namespace kilnjit::pruner
