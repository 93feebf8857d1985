// Stores the answer to a query (a type's layout or a constant's value) in the binary. _build/retries/query_glue.py
// compiles these macros, and _cpp/answers.py reads the result.
#pragma once

#ifdef KILNJIT_KERNELS
#define KILNJIT_ANSWER __device__
#else
#define KILNJIT_ANSWER __attribute__((used))
#endif

#ifdef __cplusplus

#include <kilnjit/detail/bind_defaults.h>

namespace kilnjit_bind {

// Picks the type whose layout is reported. For a pointer or a reference to a struct, that is the struct itself.
template <class KjT, bool = __is_class(KjT) || __is_union(KjT)>
struct KjTarget {
  using kj_type = typename KjUnqualified<KjT>::kj_type;
};
template <class KjT>
struct KjTarget<KjT, false> {
  using kj_type = KjT*;
};
template <class KjT>
struct KjSubject : KjUnqualified<KjT> {};
template <class KjT>
struct KjSubject<KjT*> : KjTarget<KjT> {};
template <class KjT>
struct KjSubject<KjT&> : KjUnqualified<KjT> {};

// A variable of this type puts KjT in the debug information, and runs none of KjT's constructors.
template <class KjT>
union KjHolder {
  char kj_unused;
  KjT kj_held;
  KILNJIT_CONSTEXPR KjHolder() : kj_unused(0) {}
#ifndef KILNJIT_KERNELS  // Without this, a KjT with a destructor would not compile here.
  ~KjHolder() {}
#endif
};

// A call to this function is a constant expression if and only if KjT{} is. Without the local variable, NVRTC would
// get this test wrong for a class that has a constructor.
template <class KjT>
KILNJIT_CONSTEXPR auto kj_make_one() -> decltype(void(KjT{}), 0) {
  KjT kj_made{};
  return (void(kj_made), 0);
}

// Returns KjT{} if that is a constant, and otherwise a dummy of a different type.
template <class KjT, int = kj_make_one<KjT>()>
KILNJIT_CONSTEXPR KjT kj_initial(int) {
  return KjT{};
}
template <class KjT>
KILNJIT_CONSTEXPR KjTable<1> kj_initial(long) {
  return {};
}
template <class KjT>
struct KjHasInitial : KjSame<KjT, decltype(kj_initial<KjT>(0))> {};

template <int KjCount>
struct KjText {
  char kj_characters[KjCount + 1];
};
template <class KjT>
KILNJIT_CONSTEXPR auto kj_length(const KjT& kj_text, int) -> decltype(int(kj_text.length())) {
  return int(kj_text.length());
}
template <class KjT>
KILNJIT_CONSTEXPR int kj_length(const KjT& kj_text, long) {
  int kj_count = 0;
  while (kj_text[kj_count]) ++kj_count;
  return kj_count;
}

// Treat a constant as a string if `constant[0]` is a char. Store any other constant unchanged.
template <class KjT, class = const char&>
struct KjConstant {
  static KILNJIT_CONSTEXPR int kj_size(const KjT&) { return -1; }
  template <int KjCount>
  static KILNJIT_CONSTEXPR KjT kj_copy(const KjT& kj_constant) {
    return kj_constant;
  }
};
template <class KjT>
struct KjConstant<KjT, decltype((*static_cast<KjT*>(nullptr))[0])> {
  static KILNJIT_CONSTEXPR int kj_size(const KjT& kj_text) { return kj_length(kj_text, 0); }
  template <int KjCount>
  static KILNJIT_CONSTEXPR KjText<KjCount> kj_copy(const KjT& kj_text) {
    KjText<KjCount> kj_copied = {};
    for (int kj_i = 0; kj_i < KjCount; ++kj_i) kj_copied.kj_characters[kj_i] = kj_text[kj_i];
    return kj_copied;
  }
};

}  // namespace kilnjit_bind

#define KILNJIT_ASK_LAYOUT(...)                                                                  \
  using kilnjit_subject = kilnjit_bind::KjSubject<__VA_ARGS__>::kj_type;                         \
  extern "C" {                                                                                   \
  KILNJIT_ANSWER kilnjit_bind::KjHolder<kilnjit_subject> kilnjit_described;                      \
  KILNJIT_ANSWER auto kilnjit_initial = kilnjit_bind::kj_initial<kilnjit_subject>(0);            \
  KILNJIT_ANSWER bool kilnjit_has_initial = kilnjit_bind::KjHasInitial<kilnjit_subject>::kj_yes; \
  KILNJIT_ANSWER bool kilnjit_is_trivial = __is_trivially_constructible(kilnjit_subject);        \
  }

#define KILNJIT_ASK_CONSTANT(...)                                                                                   \
  static KILNJIT_CONSTEXPR auto kilnjit_evaluate() { return (__VA_ARGS__); }                                        \
  using kilnjit_subject = decltype(kilnjit_evaluate());                                                             \
  using kilnjit_reader = kilnjit_bind::KjConstant<kilnjit_subject>;                                                 \
  constexpr int kilnjit_length = kilnjit_reader::kj_size(kilnjit_evaluate());                                       \
  constexpr auto kilnjit_constant = kilnjit_reader::kj_copy<kilnjit_length>(kilnjit_evaluate());                    \
  extern "C" {                                                                                                      \
  KILNJIT_ANSWER auto kilnjit_value = kilnjit_constant;                                                             \
  KILNJIT_ANSWER bool kilnjit_is_text = kilnjit_length >= 0;                                                        \
  KILNJIT_ANSWER auto kilnjit_type = kilnjit_bind::KjElement<kilnjit_subject>::kj_describe(kilnjit_bind::kj_value); \
  }

#else

#define KILNJIT_ASK_LAYOUT(...) \
  KILNJIT_ANSWER struct { KILNJIT_DECAY(__VA_ARGS__) kj_held; } kilnjit_described = {0};

/* A string literal has an array type, so the variable holds its characters. */
#define KILNJIT_ASK_CONSTANT(...)                                                                       \
  KILNJIT_ANSWER __typeof__(__VA_ARGS__) kilnjit_value = __VA_ARGS__;                                   \
  KILNJIT_ANSWER _Bool kilnjit_is_text = __builtin_types_compatible_p(__typeof__(__VA_ARGS__), char[]); \
  typedef KILNJIT_DECAY(__typeof__(__VA_ARGS__)) kilnjit_subject;                                       \
  KILNJIT_ANSWER struct kilnjit_record kilnjit_type = KILNJIT_RECORD(kilnjit_subject, 0, "=");

#endif
