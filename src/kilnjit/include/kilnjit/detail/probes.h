// Compile-time tests that find which of a struct's fields have initialisers, and which initialisers read other fields.
// _cpp/initializers.py generates the lines that use these macros, and reads their results.
#pragma once

#include <kilnjit/detail/query.h>

namespace kilnjit_bind {

template <bool KjCondition>
using KjOnlyIf = typename KjIf<KjCondition, int>::kj_type;

template <class KjT>
struct KjIsClass {
  static constexpr bool kj_yes = __is_class(KjT) || __is_union(KjT);
};

template <class KjT>
struct KjBare : KjUnqualified<KjT> {};
template <class KjT>
struct KjBare<KjT&> : KjUnqualified<KjT> {};

// Holds a default-initialised KjT, in which a field without an initialiser has no value.
// Before C++20, such an object is a constant only if every field has an initialiser.
template <class KjT, KjOnlyIf<__is_constructible(KjT)> = 0>
struct KjDefaultMade {
  KjT kj_made;
  KILNJIT_CONSTEXPR KjDefaultMade() {}
};

// A call of kj_read is a constant expression only if the field has a value.
template <class KjT, KjOnlyIf<!KjIsClass<KjT>::kj_yes> = 0>
KILNJIT_CONSTEXPR int kj_read(KjT kj_field) {
  return kj_field == KjT();
}
template <class KjT, KjOnlyIf<KjIsClass<KjT>::kj_yes> = 0>
KILNJIT_CONSTEXPR int kj_read(const KjT& kj_field) {
#if __cplusplus > 201703L
  return __builtin_bit_cast(KjText<sizeof(KjT) - 1>, kj_field).kj_characters[0];
#else
  return (void(kj_field), 0);
#endif
}

template <class KjT, int KjSeed, bool = __is_enum(KjT)>
struct KjSeeded {
  static KILNJIT_CONSTEXPR KjT kj_get() { return static_cast<KjT>(KjSeed); }
};
template <class KjT, int KjSeed>
struct KjSeeded<KjT, KjSeed, true> {
  static KILNJIT_CONSTEXPR KjT kj_get() { return static_cast<KjT>(KjSeed & 3); }
};
template <class KjT, int KjSeed>
struct KjSeeded<KjT*, KjSeed, false> {
  static KILNJIT_CONSTEXPR KjT* kj_get() { return nullptr; }
};

// Converts to any scalar, with a test value made from KjSeed. In a braced list, it fills the next scalar at any depth.
template <int KjSeed, int = 0>
struct KjScalar {
  template <class KjT, KjOnlyIf<!KjIsClass<KjT>::kj_yes> = 0, class = decltype(static_cast<KjT>(0))>
  KILNJIT_CONSTEXPR operator KjT() const {
    return KjSeeded<KjT, KjSeed>::kj_get();
  }
};

// Brace-initialises KjT with as many scalars as KjT accepts, up to one per KjIndex.
template <class KjT, int KjSeed, int... KjIndex>
struct KjFilled {
  static KILNJIT_CONSTEXPR KjT kj_get(long) { return KjT{}; }
};
template <class KjT, int KjSeed, int KjFirst, int... KjIndex>
struct KjFilled<KjT, KjSeed, KjFirst, KjIndex...> {
  template <class KjU = KjT, int = (void(KjU{KjScalar<KjSeed>(), KjScalar<KjSeed, KjIndex>()...}), 0)>
  static KILNJIT_CONSTEXPR KjU kj_get(int) {
    return KjU{KjScalar<KjSeed>(), KjScalar<KjSeed, KjIndex>()...};
  }
  static KILNJIT_CONSTEXPR KjT kj_get(long) { return KjFilled<KjT, KjSeed, KjIndex...>::kj_get(0); }
};

// Converts to the type of any field.
template <int KjSeed>
struct KjAny {
  template <class KjT, KjOnlyIf<!KjIsClass<KjT>::kj_yes> = 0, class = decltype(static_cast<KjT>(0))>
  KILNJIT_CONSTEXPR operator KjT() const {
    return KjSeeded<KjT, KjSeed>::kj_get();
  }
  template <class KjT, KjOnlyIf<KjIsClass<KjT>::kj_yes> = 0, class = decltype(KjT{}), class = void>
  KILNJIT_CONSTEXPR operator KjT() const {
    return KjFilled<KjT, KjSeed, 1, 2, 3, 4, 5, 6, 7, 8>::kj_get(0);
  }
};

}  // namespace kilnjit_bind

// Defines kilnjit_struct_<id> as the type of a field or an array element. Falls back to char for a private field.
#define KILNJIT_MEMBER_TYPE(id, parent, access)                                                              \
  template <class KjT>                                                                                       \
  auto kilnjit_member_##id(KjT* kj_object, int)->kilnjit_bind::KjBare<decltype(((*kj_object)access))>;       \
  template <class KjT>                                                                                       \
  kilnjit_bind::KjBare<char> kilnjit_member_##id(KjT*, long);                                                \
  using kilnjit_struct_##id =                                                                                \
      decltype(kilnjit_member_##id(static_cast<kilnjit_struct_##parent*>(nullptr), 0))::kj_type;

// Brace-initialises the struct with the given arguments, and stores the object in the binary if it is a constant.
#define KILNJIT_MAKE(id, name, ...)                                                                          \
  template <class KjT, int = (void(KjT{__VA_ARGS__}), 0)>                                                    \
  KILNJIT_CONSTEXPR KjT kilnjit_make_##id##_##name(int) {                                                    \
    return KjT{__VA_ARGS__};                                                                                 \
  }                                                                                                          \
  template <class KjT>                                                                                       \
  KILNJIT_CONSTEXPR int kilnjit_make_##id##_##name(long) {                                                   \
    return 0;                                                                                                \
  }                                                                                                          \
  extern "C" {                                                                                               \
  KILNJIT_ANSWER auto kilnjit_made_##id##_##name = kilnjit_make_##id##_##name<kilnjit_struct_##id>(0);       \
  KILNJIT_ANSWER bool kilnjit_is_made_##id##_##name =                                                        \
      kilnjit_bind::KjIsClass<decltype(kilnjit_make_##id##_##name<kilnjit_struct_##id>(0))>::kj_yes;         \
  }

#define KILNJIT_DESCRIBE(id)                                                                                    \
  extern "C" {                                                                                                  \
  KILNJIT_ANSWER auto kilnjit_made_##id##_initial = kilnjit_bind::kj_initial<kilnjit_struct_##id>(0);           \
  KILNJIT_ANSWER bool kilnjit_is_made_##id##_initial = kilnjit_bind::KjIsClass<kilnjit_struct_##id>::kj_yes &&  \
                                                       kilnjit_bind::KjHasInitial<kilnjit_struct_##id>::kj_yes; \
  KILNJIT_ANSWER bool kilnjit_aggregate_##id = __is_aggregate(kilnjit_struct_##id);                             \
  }

// Stores whether the field at `path` has an initialiser. The field is read from a named object, because NVRTC
// zero-fills temporaries, which would make every field look initialised.
#define KILNJIT_IS_INITIALIZED(id, number, path)                                                             \
  template <class KjT>                                                                                       \
  KILNJIT_CONSTEXPR auto kilnjit_read_##id##_##number()                                                      \
      ->decltype(kilnjit_bind::kj_read(kilnjit_bind::KjDefaultMade<KjT>().kj_made.path)) {                   \
    kilnjit_bind::KjDefaultMade<KjT> kj_object;                                                              \
    return kilnjit_bind::kj_read(kj_object.kj_made.path);                                                    \
  }                                                                                                          \
  template <class KjT, int = kilnjit_read_##id##_##number<KjT>()>                                            \
  KILNJIT_CONSTEXPR bool kilnjit_can_read_##id##_##number(int) {                                             \
    return true;                                                                                             \
  }                                                                                                          \
  template <class KjT>                                                                                       \
  KILNJIT_CONSTEXPR bool kilnjit_can_read_##id##_##number(long) {                                            \
    return false;                                                                                            \
  }                                                                                                          \
  extern "C" {                                                                                               \
  KILNJIT_ANSWER bool kilnjit_initialized_##id##_##number =                                                  \
      kilnjit_can_read_##id##_##number<kilnjit_struct_##id>(0);                                              \
  }
