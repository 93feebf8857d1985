// Makes the compiler describe a function's type in a constant table, which _cpp/type_table.py reads from the binary.
// Also wraps each host function in a *thunk*, so that the call core (kilnjit's native caller) can call all host
// functions through one signature.
//
// This header includes no others, to keep every compile fast. Its names start with kj so that they cannot clash with
// the user's -D macros, such as T, N and size.
#pragma once

#if __cplusplus < 201402L
#error "kilnjit needs C++14 or later: raise std="
#endif

#ifdef __CUDACC__
#define KILNJIT_CONSTEXPR __host__ __device__ constexpr
#else
#define KILNJIT_CONSTEXPR constexpr
#endif

#if defined(__clang__) && !defined(__NVCC__)
#define KILNJIT_TRIVIALLY_DESTROYED __is_trivially_destructible
#else
#define KILNJIT_TRIVIALLY_DESTROYED __has_trivial_destructor
#endif

namespace kilnjit {
template <class KjElement, int KjRank>
struct Tensor;
}

namespace kilnjit_bind {

// _cpp/type_table.py and bind_c.h depend on the order of both enums.
enum KjForm {
  kj_value,
  kj_const_reference,
  kj_pointer,
  kj_tensor,
  kj_reference,   // A reference that cannot be passed.
  kj_by_address,  // A reference that is passed as an address.
  kj_span,        // bind_std.h describes this form and those below.
  kj_string,
  kj_vector,
  kj_optional,
  kj_tuple
};
enum KjCategory {
  kj_other,
  kj_void,
  kj_bool,
  kj_signed,
  kj_unsigned,
  kj_char,
  kj_float,
  kj_struct,
  kj_address,
  kj_complex,        // Only C reports this. In C++, a complex type is recognised by its name.
  kj_unsigned_char,  // Plain char, on a platform where that is unsigned.
  kj_object,         // A class that owns resources or has virtual functions. Python arrays cannot hold it.
  kj_function,
  kj_quad  // A 128-bit float, for which Python arrays have no dtype.
};

struct KjRecord {
  unsigned char kj_form, kj_category, kj_const, kj_rank;
  // For a pointer or a tensor, these describe the element. They are 0 for an incomplete type.
  unsigned kj_size, kj_align;
  char kj_name[112];
  unsigned kj_extent;  // For a pointer to an array: the array's total number of elements, over all dimensions.
};

template <int KjCount>
struct KjTable {
  // The result comes first, and the parameters follow. A container's record is followed by its elements' records.
  KjRecord kj_records[KjCount];
};

template <bool KjCondition, class KjT = void>
struct KjIf {};
template <class KjT>
struct KjIf<true, KjT> {
  using kj_type = KjT;
};

// The primary template is for types on which sizeof fails, such as incomplete ones.
template <class KjT, class = void>
struct KjLayout {
  static constexpr unsigned kj_size = 0, kj_align = 0;
  static constexpr bool kj_plain = false, kj_is_object = false;
};
template <class KjT>
struct KjLayout<KjT, decltype(void(sizeof(KjT)))> {
  static constexpr unsigned kj_size = sizeof(KjT), kj_align = alignof(KjT);
  // A class owns resources if both its destructor and its assignment are non-trivial, as with a std::vector member. A
  // destructor alone is not enough evidence.
  static constexpr bool kj_owns = !KILNJIT_TRIVIALLY_DESTROYED(KjT) && !__is_trivially_assignable(KjT&, const KjT&);
  static constexpr bool kj_is_object = kj_owns || __is_polymorphic(KjT);
#ifdef KILNJIT_KERNELS  // A destructor is harmless here: a launch copies the bytes, and never destroys the copy.
  static constexpr bool kj_is_data = !kj_is_object;
#else
  static constexpr bool kj_is_data = KILNJIT_TRIVIALLY_DESTROYED(KjT) && !kj_is_object;
#endif
  // A plain type can be built from raw bytes, even if it has its own copy constructor.
  static constexpr bool kj_plain = __is_trivially_copyable(KjT) || (kj_is_data && __is_constructible(KjT, const KjT&));
};
template <>
struct KjLayout<void> {
  static constexpr unsigned kj_size = 0, kj_align = 0;
  static constexpr bool kj_plain = true;
};

// Used to detect function types. Apart from references, they are the only types that cannot be const.
template <class KjT>
struct KjIsConst {
  static constexpr bool kj_yes = false;
};
template <class KjT>
struct KjIsConst<const KjT> {
  static constexpr bool kj_yes = true;
};

template <class KjT, bool = __is_enum(KjT)>
struct KjKind {
  static constexpr int kj_category = !KjIsConst<const KjT>::kj_yes           ? kj_function
                                     : !(__is_class(KjT) || __is_union(KjT)) ? kj_other
                                     : KjLayout<KjT>::kj_is_object           ? kj_object
                                                                             : kj_struct;
};
template <class KjT>
struct KjKind<KjT, true> : KjKind<__underlying_type(KjT)> {};
template <class KjT>
struct KjKind<KjT*, false> {
  static constexpr int kj_category = kj_address;
};

#define KILNJIT_KIND(type, category)             \
  template <>                                    \
  struct KjKind<type> {                          \
    static constexpr int kj_category = category; \
  }
KILNJIT_KIND(void, kj_void);
KILNJIT_KIND(bool, kj_bool);
KILNJIT_KIND(char, char(-1) < char(1) ? kj_char : kj_unsigned_char);
KILNJIT_KIND(signed char, kj_signed);
KILNJIT_KIND(short, kj_signed);
KILNJIT_KIND(int, kj_signed);
KILNJIT_KIND(long, kj_signed);
KILNJIT_KIND(long long, kj_signed);
KILNJIT_KIND(wchar_t, wchar_t(-1) < wchar_t(1) ? kj_signed : kj_unsigned);
KILNJIT_KIND(unsigned char, kj_unsigned);
KILNJIT_KIND(unsigned short, kj_unsigned);
KILNJIT_KIND(unsigned, kj_unsigned);
KILNJIT_KIND(unsigned long, kj_unsigned);
KILNJIT_KIND(unsigned long long, kj_unsigned);
KILNJIT_KIND(char16_t, kj_unsigned);
KILNJIT_KIND(char32_t, kj_unsigned);
KILNJIT_KIND(float, kj_float);
KILNJIT_KIND(double, kj_float);
KILNJIT_KIND(long double, kj_float);
#if defined(__SIZEOF_FLOAT128__) && defined(__x86_64__) && !defined(__CUDACC__)
KILNJIT_KIND(__float128, kj_quad);
#endif
#undef KILNJIT_KIND

// Stores KjT's name in the record. Python recognises types like __half by name, so they need no declarations here.
template <class KjT>
KILNJIT_CONSTEXPR KjRecord kj_named(KjRecord kj_record) {
  const char* kj_text = __PRETTY_FUNCTION__;  // This text ends in "[with KjT = float]", for example.
  while (*kj_text != '=') ++kj_text;
  // The name starts two characters after the '='. The last byte of kj_name stays zero.
  for (int kj_i = 0; kj_i < 111 && kj_text[kj_i + 2]; ++kj_i) {
    kj_record.kj_name[kj_i] = kj_text[kj_i + 2];
  }
  return kj_record;
}

// KjElement builds a type's record. KjUnqualified strips const and volatile first. KjPointee also strips array bounds.
template <class KjT, bool KjConst = false>
struct KjElement {
  using kj_type = KjT;
  static KILNJIT_CONSTEXPR KjRecord kj_describe(int kj_form, int kj_rank = 0) {
    const bool kj_copied = kj_form == kj_value || kj_form == kj_const_reference;
    const int kj_category = kj_copied && !KjLayout<KjT>::kj_plain ? int(kj_other) : KjKind<KjT>::kj_category;
    return kj_named<KjT>({static_cast<unsigned char>(kj_form),
                          static_cast<unsigned char>(kj_category),
                          KjConst,
                          static_cast<unsigned char>(kj_rank),
                          KjLayout<KjT>::kj_size,
                          KjLayout<KjT>::kj_align,
                          {},
                          0});
  }
};
template <class KjT>
struct KjUnqualified : KjElement<KjT> {};
template <class KjT>
struct KjUnqualified<const KjT> : KjElement<KjT, true> {};
template <class KjT>
struct KjUnqualified<volatile KjT> : KjElement<KjT> {};
template <class KjT>
struct KjUnqualified<const volatile KjT> : KjElement<KjT, true> {};
template <class KjT>
struct KjPointee : KjUnqualified<KjT> {};
template <class KjT, decltype(sizeof(0)) KjCount>
struct KjPointee<KjT[KjCount]> : KjPointee<KjT> {
  static KILNJIT_CONSTEXPR KjRecord kj_describe(int kj_form, int kj_rank = 0) {
    KjRecord kj_record = KjPointee<KjT>::kj_describe(kj_form, kj_rank);
    const unsigned long long kj_extent = KjCount * (kj_record.kj_extent ? kj_record.kj_extent : 1ull);
    kj_record.kj_extent = kj_extent < ~0u ? unsigned(kj_extent) : ~0u;
    return kj_record;
  }
};

// A KjParameter says how a parameter or a result is passed between the call core and C++.
// - kj_passable says whether the type can be passed at all.
// - kj_append adds the type's records to a table, and kj_count is their number.
// - kj_load turns what the call core has packed into an argument, and kj_save packs a result.
template <class KjStored, class KjDescribed, int KjHow, int KjRank = 0>
struct KjCopied {
  using kj_stored = KjStored;
  static constexpr bool kj_passable = KjLayout<KjStored>::kj_plain;
  static constexpr int kj_count = 1;
  static KILNJIT_CONSTEXPR KjRecord* kj_append(KjRecord* kj_next) {
    *kj_next = KjDescribed::kj_describe(KjHow, KjRank);
    return kj_next + 1;
  }
  template <class KjT = KjStored>
  static KjT& kj_load(void* kj_packed) {
    return *static_cast<KjT*>(kj_packed);
  }
  template <class KjT>
  static void kj_save(void* kj_packed, const KjT& kj_result) {
    __builtin_memcpy(kj_packed, const_cast<const char*>(&reinterpret_cast<const volatile char&>(kj_result)),
                     sizeof(KjT));
  }
};

// bind_std.h specialises this for the standard library's containers.
template <class KjT, int KjHow, class = void>
struct KjValue : KjCopied<typename KjUnqualified<KjT>::kj_type, KjUnqualified<KjT>, KjHow> {};

template <class KjT, int KjHow = kj_value>
struct KjParameter : KjValue<KjT, KjHow> {};
template <class KjT, int KjHow>
struct KjParameter<KjT*, KjHow> : KjCopied<KjT*, KjPointee<KjT>, kj_pointer> {};
template <class KjT, int KjRank, int KjHow>
struct KjParameter<kilnjit::Tensor<KjT, KjRank>, KjHow>
    : KjCopied<kilnjit::Tensor<KjT, KjRank>, KjUnqualified<KjT>, kj_tensor, KjRank> {};

template <class KjT>
struct KjReference : KjCopied<char, KjUnqualified<KjT>, kj_reference> {
  static constexpr bool kj_passable = false;
};
template <class KjT>
struct KjParameter<KjT&&, kj_value> : KjReference<KjT> {};

template <bool KjCondition, class KjThen, class KjElse>
struct KjEither : KjThen {};
template <class KjThen, class KjElse>
struct KjEither<false, KjThen, KjElse> : KjElse {};

#ifdef KILNJIT_KERNELS  // A kernel would read a reference as a device address.
template <class KjT>
struct KjParameter<KjT&, kj_value> : KjReference<KjT> {};
#else
template <class KjT>
struct KjByAddress : KjCopied<KjT*, KjPointee<KjT>, kj_by_address> {
  using kj_stored = KjT&;
  static KjT& kj_load(void* kj_packed) { return **static_cast<KjT**>(kj_packed); }
  static void kj_save(void* kj_packed, KjT& kj_result) {
    *static_cast<KjT**>(kj_packed) = __builtin_addressof(kj_result);
  }
};
template <class KjT>
struct KjParameter<KjT&, kj_value> : KjByAddress<KjT> {};
template <class KjT>
struct KjParameter<const KjT&, kj_value> : KjEither<KjParameter<KjT, kj_const_reference>::kj_passable,
                                                    KjParameter<KjT, kj_const_reference>, KjByAddress<const KjT> > {};
template <class KjT, decltype(sizeof(0)) KjCount>
struct KjParameter<const KjT (&)[KjCount], kj_value> : KjByAddress<const KjT[KjCount]> {};
template <class KjT, decltype(sizeof(0)) KjCount>
struct KjParameter<KjT (&)[KjCount], kj_value> : KjByAddress<KjT[KjCount]> {};
#endif

template <int... KjNumbers>
KILNJIT_CONSTEXPR int kj_sum() {
  const int kj_numbers[] = {0, KjNumbers...};
  int kj_total = 0;
  for (int kj_number : kj_numbers) kj_total += kj_number;
  return kj_total;
}

template <class KjResult, class... KjArgs>
KILNJIT_CONSTEXPR auto kj_table(KjResult (*)(KjArgs...)) {
  KjTable<kj_sum<KjParameter<KjResult>::kj_count, KjParameter<KjArgs>::kj_count...>()> kj_made = {};
  KjRecord* kj_next = kj_made.kj_records;
  // The items of a braced list are evaluated in order.
  KjRecord* kj_ends[] = {kj_next = KjParameter<KjResult>::kj_append(kj_next),
                         kj_next = KjParameter<KjArgs>::kj_append(kj_next)...};
  (void)kj_ends;
  return kj_made;
}
// A variable, a class member or a C-style variadic function cannot be bound. A one-byte table tells Python so.
KILNJIT_CONSTEXPR char kj_table(...) { return 1; }

template <class KjA, class KjB>
struct KjSame {
  static constexpr bool kj_yes = false;
};
template <class KjT>
struct KjSame<KjT, KjT> {
  static constexpr bool kj_yes = true;
};

template <class KjT>
struct KjArraySize {
  static constexpr unsigned long long kj_bytes = 0;
};
template <class KjT, decltype(sizeof(0)) KjCount>
struct KjArraySize<KjT[KjCount]> {
  static constexpr unsigned long long kj_bytes = sizeof(KjT[KjCount]);
};

// Says whether a declaration that kilnjit found by scanning the source text matches the bound function. Read by
// _cpp/confirmation.py. KjWritten are the declaration's parameter types, before arrays decay to pointers.
template <bool KjFits, class... KjWritten>
struct KjVerdict {
  static constexpr bool kj_fits = KjFits;
  unsigned long long kj_numbers[1 + sizeof...(KjWritten)];
  static KILNJIT_CONSTEXPR KjVerdict kj_make(bool kj_is_same_function) {
    return {{KjFits && kj_is_same_function, KjArraySize<KjWritten>::kj_bytes...}};
  }
};

template <class KjResult, class... KjArgs>
KILNJIT_CONSTEXPR auto kj_parameters_of(KjResult (*)(KjArgs...)) -> void (*)(KjArgs...) {
  return nullptr;
}

template <class KjFunction, KjFunction>
struct KjAddress {};

#ifndef KILNJIT_KERNELS
using KjThunk = void (*)(void** kj_args, void* kj_result);

// Replacements for std::declval, std::index_sequence and std::make_index_sequence.
template <class KjT>
KjT kj_fake();

template <int... KjIndex>
struct KjIndices {};
template <int KjCount, int... KjIndex>
struct KjCountTo : KjCountTo<KjCount - 1, KjCount - 1, KjIndex...> {};
template <int... KjIndex>
struct KjCountTo<0, KjIndex...> {
  using kj_type = KjIndices<KjIndex...>;
};

// Copies a returned C string if it may point into a container argument, which dies before Python reads the string.
template <class KjResult, bool KjHasContainer>
struct KjKeeper {
  static void kj_keep(void*) {}
};
template <class KjChar>
struct KjKeeper<const KjChar*, true> {
  static void kj_keep(void* kj_result) {
    static thread_local char* kj_kept;
    char*& kj_text = *static_cast<char**>(kj_result);
    if (!kj_text || (KjKind<KjChar>::kj_category != kj_char && KjKind<KjChar>::kj_category != kj_unsigned_char)) return;
    kj_text = __builtin_strdup(kj_text);
    __builtin_free(kj_kept);
    kj_kept = kj_text;
  }
};

template <bool KjPassable, class KjEntry, class KjSequence, class KjResult, class... KjArgs>
struct KjCaller {
  static constexpr KjThunk kj_thunk() { return nullptr; }
};
// The result may be a view of a temporary argument, so save the result in the same statement as the call.
template <class KjEntry, int... KjIndex, class KjResult, class... KjArgs>
struct KjCaller<true, KjEntry, KjIndices<KjIndex...>, KjResult, KjArgs...> {
  static void kj_call(void** kj_args, void* kj_result) {
    (void)kj_args;
    constexpr bool kj_has_container = kj_sum<KjParameter<KjArgs>::kj_count...>() > int(sizeof...(KjArgs));
    KjParameter<KjResult>::kj_save(kj_result, KjEntry::kj_call(KjParameter<KjArgs>::kj_load(kj_args[KjIndex])...)),
        KjKeeper<KjResult, kj_has_container>::kj_keep(kj_result);
  }
  static constexpr KjThunk kj_thunk() { return &kj_call; }
};
template <class KjEntry, int... KjIndex, class... KjArgs>
struct KjCaller<true, KjEntry, KjIndices<KjIndex...>, void, KjArgs...> {
  static void kj_call(void** kj_args, void*) {
    (void)kj_args;
    KjEntry::kj_call(KjParameter<KjArgs>::kj_load(kj_args[KjIndex])...);
  }
  static constexpr KjThunk kj_thunk() { return &kj_call; }
};

template <class KjEntry, class KjResult, class... KjArgs>
constexpr KjThunk kj_thunk(KjResult (*)(KjArgs...)) {
  return KjCaller<kj_sum<!KjParameter<KjResult>::kj_passable, !KjParameter<KjArgs>::kj_passable...>() == 0, KjEntry,
                  typename KjCountTo<sizeof...(KjArgs)>::kj_type, KjResult, KjArgs...>::kj_thunk();
}
template <class KjEntry>
constexpr KjThunk kj_thunk(...) {
  return nullptr;
}
#endif

}  // namespace kilnjit_bind

#ifdef KILNJIT_KERNELS

#define KILNJIT_EXPORT __device__

// Python finds the kernel's mangled name from the relocation of kilnjit_entry_*. This works for both nvcc and NVRTC.
#define KILNJIT_BIND_AS(id, type, ...)                                                     \
  extern "C" {                                                                             \
  __device__ auto kilnjit_table_##id = kilnjit_bind::kj_table(static_cast<type>(nullptr)); \
  __device__ type kilnjit_entry_##id = &__VA_ARGS__;                                       \
  }
#define KILNJIT_BIND_OVERLOAD(id, shape, ...) \
  using kilnjit_type_##id = shape*;           \
  KILNJIT_BIND_AS(id, kilnjit_type_##id, __VA_ARGS__)

#else

#define KILNJIT_EXPORT __attribute__((visibility("default"), used))

// Binding a __device__ function must fail. nvcc and Ascend's bisheng object only to a direct call, so add a dead call.
#if defined(__CUDACC__) || defined(__CCE__)
#define KILNJIT_MUST_BE_FOR_HOST(...) \
  if (false) (void)(__VA_ARGS__)
#else
#define KILNJIT_MUST_BE_FOR_HOST(...)
#endif

// The thunk calls through a pointer. A call by name could reach another overload, or a built-in function.
#define KILNJIT_BIND_AS(id, type, ...)                                                                              \
  struct kilnjit_caller_##id {                                                                                      \
    template <class... KjArgs>                                                                                      \
    static decltype(auto) kj_call(KjArgs&&... kj_args) {                                                            \
      KILNJIT_MUST_BE_FOR_HOST((__VA_ARGS__)(kj_args...));                                                          \
      type volatile kj_function = &__VA_ARGS__;                                                                     \
      return kj_function(static_cast<KjArgs&&>(kj_args)...);                                                        \
    }                                                                                                               \
  };                                                                                                                \
  extern "C" {                                                                                                      \
  KILNJIT_EXPORT auto kilnjit_table_##id = kilnjit_bind::kj_table(static_cast<type>(nullptr));                      \
  KILNJIT_EXPORT auto kilnjit_entry_##id = kilnjit_bind::kj_thunk<kilnjit_caller_##id>(static_cast<type>(nullptr)); \
  }
// `shape` is void(parameters). The cast fails unless an overload has exactly those parameters.
#define KILNJIT_BIND_OVERLOAD(id, shape, ...)                                                         \
  template <class... KjArgs>                                                                          \
  auto kilnjit_pick_##id(void (*)(KjArgs...))                                                         \
      ->decltype((__VA_ARGS__)(kilnjit_bind::kj_fake<KjArgs>()...)) (*)(KjArgs...);                   \
  using kilnjit_type_##id =                                                                           \
      decltype(static_cast<decltype(kilnjit_pick_##id(static_cast<shape*>(nullptr)))>(&__VA_ARGS__)); \
  KILNJIT_BIND_AS(id, kilnjit_type_##id, __VA_ARGS__)

#endif

#define KILNJIT_BIND(id, ...)                       \
  using kilnjit_type_##id = decltype(&__VA_ARGS__); \
  KILNJIT_BIND_AS(id, kilnjit_type_##id, __VA_ARGS__)

// Declares a *twin*: a function that accepts a function pointer only if it has the parameter types that the source scan
// found. Passing the bound function to the twin thus tests whether the scan was right.
#define KILNJIT_TWIN(name, ...) auto name(void (*)(__VA_ARGS__))->::kilnjit_bind::KjVerdict<true, __VA_ARGS__>;
#define KILNJIT_IS_SAME_FUNCTION(type, one, other) \
  (kilnjit_bind::KjSame<kilnjit_bind::KjAddress<type, one>, kilnjit_bind::KjAddress<type, other> >::kj_yes)
// Exports the KjVerdict of that test. The last argument is the twin, with the bound function's template arguments.
#define KILNJIT_TEST(id, type, is_same_function, ...)                                                       \
  template <class KjFunction>                                                                               \
  auto kilnjit_test_##id(KjFunction kj_function, int)                                                       \
      ->decltype(__VA_ARGS__(kilnjit_bind::kj_parameters_of(kj_function)));                                 \
  template <class KjFunction>                                                                               \
  kilnjit_bind::KjVerdict<false> kilnjit_test_##id(KjFunction, long);                                       \
  using kilnjit_outcome_##id = decltype(kilnjit_test_##id(static_cast<type>(nullptr), 0));                  \
  extern "C" {                                                                                              \
  KILNJIT_EXPORT kilnjit_outcome_##id kilnjit_verdict_##id = kilnjit_outcome_##id::kj_make(is_same_function); \
  }

// Stores a string in the binary for Python to read back, such as the name under which a function was requested.
#define KILNJIT_TEXT(name, text)               \
  extern "C" {                                 \
  KILNJIT_EXPORT char kilnjit_##name[] = text; \
  }
