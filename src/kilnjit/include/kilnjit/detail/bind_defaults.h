// Evaluates a function's default arguments. _cpp/confirmation.py generates the lines that use these macros.
//
// C++ cannot name a default argument, so those lines repeat its text, in a class template in the function's namespace.
#pragma once

namespace kilnjit_bind {

template <int KjIndex, class KjFirst, class... KjRest>
struct KjNth : KjNth<KjIndex - 1, KjRest...> {};
template <class KjFirst, class... KjRest>
struct KjNth<0, KjFirst, KjRest...> {
  using kj_type = KjFirst;
};

template <int KjIndex, class KjResult, class... KjArgs>
KILNJIT_CONSTEXPR KjNth<KjIndex, KjResult, KjArgs...> kj_nth_of(KjResult (*)(KjArgs...)) {
  return {};
}

// The type of a function's result (index 0) or of one of its parameters (index 1 and up).
template <int KjIndex, class KjFunction>
using KjTypeAt = typename decltype(kj_nth_of<KjIndex>(KjFunction()))::kj_type;

// The type that a default is evaluated as. For `const int&` this is `int`, so that no reference binds to a temporary.
template <int KjIndex, class KjFunction>
using KjStoredAt = typename KjParameter<KjTypeAt<KjIndex, KjFunction>>::kj_stored;

// Says whether a default's value lasts until the call. For a const reference it may not, as it could be a temporary.
template <class KjT>
struct KjOutlivesDefault {
  static constexpr bool kj_yes = true;
};
template <class KjT>
struct KjOutlivesDefault<const KjT&> {
  static constexpr bool kj_yes = false;
};

}  // namespace kilnjit_bind

#define KILNJIT_CHECK_DEFAULT(id)                                                  \
  static_assert(::kilnjit_outcome_##id::kj_fits, "it belongs to another overload"); \
  static_assert(::kilnjit_bind::KjOutlivesDefault<KjStored>::kj_yes, "it may be a temporary object")

// A kernel's default is a constant, which Python reads from the binary. A host function's is computed per call.
#ifdef KILNJIT_KERNELS

#define KILNJIT_DEFAULT_IS(...) static constexpr KjStored kj_default = __VA_ARGS__
#define KILNJIT_DEFAULT(id, function, position, ...)                           \
  extern "C" {                                                                 \
  __device__ auto kilnjit_default_##id##_##position = __VA_ARGS__::kj_default; \
  }

#else

#define KILNJIT_DEFAULT_IS(...) \
  static KjStored kj_default() { return __VA_ARGS__; }
#define KILNJIT_DEFAULT(id, function, position, ...)                                       \
  static void kilnjit_make_##id##_##position(void**, void* kj_packed) {                    \
    using KjType = kilnjit_bind::KjTypeAt<position, kilnjit_type_##function>;              \
    kilnjit_bind::KjParameter<KjType>::kj_save(kj_packed, __VA_ARGS__::kj_default());      \
  }                                                                                        \
  extern "C" {                                                                             \
  KILNJIT_EXPORT auto kilnjit_default_##id##_##position = &kilnjit_make_##id##_##position; \
  }

#endif
