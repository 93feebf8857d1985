// Lets a host function take and return std::string, string_view, vector, optional, pair and tuple, and take std::span.
//
// A span is packed as an address and a count. The others are sent as bytes, in the format of _call/containers.py:
// - A number, a pointer or a plain struct is sent as it lies in memory.
// - A string, a vector or an optional is an 8-byte count, and then that many elements.
// - A pair or a tuple is its elements, one after another.
// A flag byte precedes the whole value. If the flag is 1, the C++ object's raw bytes follow instead of this format.
//
// The containers are recognised by name, so that this file need not include their headers, which are slow to compile.
#pragma once

#pragma push_macro("data")
#pragma push_macro("size")
#pragma push_macro("get")
#pragma push_macro("push_back")
#pragma push_macro("reserve")
#undef data
#undef size
#undef get
#undef push_back
#undef reserve

namespace kilnjit_bind {

using KjSize = decltype(sizeof(0));

// Says whether a __PRETTY_FUNCTION__ such as "... [with KjTemplate = std::__cxx11::basic_string]" names std::kj_name.
constexpr bool kj_names_std(const char* kj_text, const char* kj_name) {
  while (*kj_text != '=') ++kj_text;
  for (const char* kj_prefix = "= std::"; *kj_prefix; ++kj_prefix, ++kj_text) {
    if (*kj_text != *kj_prefix) return false;
  }
  if (*kj_text == '_') {  // Skip an inline namespace.
    while (*kj_text && *kj_text != ':') ++kj_text;
    while (*kj_text == ':') ++kj_text;
  }
  for (; *kj_name; ++kj_name, ++kj_text) {
    if (*kj_text != *kj_name) return false;
  }
  return *kj_text == ']' || *kj_text == ';';
}

template <template <class...> class KjTemplate>
constexpr int kj_form_of() {
  const char* kj_text = __PRETTY_FUNCTION__;
  if (kj_names_std(kj_text, "basic_string") || kj_names_std(kj_text, "basic_string_view")) return kj_string;
  if (kj_names_std(kj_text, "vector")) return kj_vector;
  if (kj_names_std(kj_text, "optional")) return kj_optional;
  if (kj_names_std(kj_text, "pair") || kj_names_std(kj_text, "tuple")) return kj_tuple;
  return kj_value;
}

template <template <class, KjSize> class KjTemplate>
constexpr bool kj_is_span() {
  return kj_names_std(__PRETTY_FUNCTION__, "span");
}

// Serialises a value in two passes. The first pass has no buffer, and only measures the size.
struct KjWriter {
  char* kj_buffer;
  KjSize kj_size;

  void kj_add(const void* kj_bytes, KjSize kj_length) {
    if (kj_buffer) __builtin_memcpy(kj_buffer + kj_size, kj_bytes, kj_length);
    kj_size += kj_length;
  }
};

// Reads and writes a type in the format above. See also KjParameter in bind.h. The primary template is for plain types.
template <class KjT, class = void>
struct KjCodec : KjParameter<KjT> {
  static constexpr bool kj_passable = KjLayout<KjT>::kj_plain;
  template <class KjU = KjT>
  static KjU kj_read(const char*& kj_bytes) {
    alignas(KjU) char kj_copy[sizeof(KjU)];
    __builtin_memcpy(kj_copy, kj_bytes, sizeof kj_copy);
    kj_bytes += sizeof kj_copy;
    KjU* kj_element = reinterpret_cast<KjU*>(kj_copy);
    return *kj_element;
  }
  template <class KjU = KjT>
  static void kj_write(KjWriter& kj_writer, const typename KjElement<KjU>::kj_type& kj_element) {
    kj_writer.kj_add(__builtin_addressof(kj_element), sizeof(KjU));
  }
};
template <class KjT>
struct KjCodec<const KjT> : KjCodec<KjT> {};
template <class KjT>
struct KjCodec<KjT&> : KjReference<KjT> {};
template <class KjT>
struct KjCodec<KjT&&> : KjReference<KjT> {};

// In the KjRecord that describes a container, kj_rank holds the number of element types.
template <class KjT, int KjHow, class... KjElements>
struct KjContainer {
  static constexpr bool kj_passable = kj_sum<!KjCodec<KjElements>::kj_passable...>() == 0;
  static constexpr int kj_count = 1 + kj_sum<KjCodec<KjElements>::kj_count...>();
  static KILNJIT_CONSTEXPR KjRecord* kj_append(KjRecord* kj_next) {
    *kj_next = KjElement<KjT>::kj_describe(KjHow, sizeof...(KjElements));
    KjRecord* kj_ends[] = {++kj_next, kj_next = KjCodec<KjElements>::kj_append(kj_next)...};
    (void)kj_ends;
    return kj_next;
  }
};

template <class KjT, int KjHow, class KjItem>
struct KjSequence : KjContainer<KjT, KjHow, KjItem> {
  static void kj_write(KjWriter& kj_writer, const KjT& kj_items) {
    KjSize kj_length = 0;
    for (const auto& kj_item : kj_items) kj_length += (void(kj_item), 1);
    KjCodec<KjSize>::kj_write(kj_writer, kj_length);
    for (const auto& kj_item : kj_items) KjCodec<KjItem>::kj_write(kj_writer, kj_item);
  }
};

template <class KjT, int KjHow>
using KjOfForm = typename KjIf<KjT::kj_form == KjHow>::kj_type;
template <template <class...> class KjTemplate>
struct KjFormOf {
  static constexpr int kj_form = kj_form_of<KjTemplate>();
};

template <template <class...> class KjTemplate, class... KjRest>
struct KjCodec<KjTemplate<char, KjRest...>, KjOfForm<KjFormOf<KjTemplate>, kj_string>>
    : KjSequence<KjTemplate<char, KjRest...>, kj_string, char> {
  static KjTemplate<char, KjRest...> kj_read(const char*& kj_bytes) {
    const KjSize kj_length = KjCodec<KjSize>::kj_read(kj_bytes);
    kj_bytes += kj_length;
    return KjTemplate<char, KjRest...>(kj_bytes - kj_length, kj_length);
  }
};

template <template <class...> class KjTemplate, class KjItem, class KjAllocator>
struct KjCodec<KjTemplate<KjItem, KjAllocator>, KjOfForm<KjFormOf<KjTemplate>, kj_vector>>
    : KjSequence<KjTemplate<KjItem, KjAllocator>, kj_vector, KjItem> {
  static KjTemplate<KjItem, KjAllocator> kj_read(const char*& kj_bytes) {
    const KjSize kj_length = KjCodec<KjSize>::kj_read(kj_bytes);
    KjTemplate<KjItem, KjAllocator> kj_items;
    kj_items.reserve(kj_length);
    for (KjSize kj_i = 0; kj_i < kj_length; ++kj_i) kj_items.push_back(KjCodec<KjItem>::kj_read(kj_bytes));
    return kj_items;
  }
};

template <template <class...> class KjTemplate, class KjItem>
struct KjCodec<KjTemplate<KjItem>, KjOfForm<KjFormOf<KjTemplate>, kj_optional>>
    : KjContainer<KjTemplate<KjItem>, kj_optional, KjItem> {
  static KjTemplate<KjItem> kj_read(const char*& kj_bytes) {
    if (KjCodec<KjSize>::kj_read(kj_bytes) == 0) return {};
    return KjTemplate<KjItem>(KjCodec<KjItem>::kj_read(kj_bytes));
  }
  static void kj_write(KjWriter& kj_writer, const KjTemplate<KjItem>& kj_item) {
    KjCodec<KjSize>::kj_write(kj_writer, kj_item ? 1 : 0);
    if (kj_item) KjCodec<KjItem>::kj_write(kj_writer, *kj_item);
  }
};

// Makes get<0>(pair) parse as a call. Argument-dependent look-up then finds std::get.
template <class>
void get();

template <template <class...> class KjTemplate, class... KjItems>
struct KjCodec<KjTemplate<KjItems...>, KjOfForm<KjFormOf<KjTemplate>, kj_tuple>>
    : KjContainer<KjTemplate<KjItems...>, kj_tuple, KjItems...> {
  static KjTemplate<KjItems...> kj_read(const char*& kj_bytes) {
    (void)kj_bytes;
    return KjTemplate<KjItems...>{KjCodec<KjItems>::kj_read(kj_bytes)...};
  }
  static void kj_write(KjWriter& kj_writer, const KjTemplate<KjItems...>& kj_items) {
    kj_write_each(kj_writer, kj_items, typename KjCountTo<sizeof...(KjItems)>::kj_type());
  }
  template <int... KjIndex>
  static void kj_write_each(KjWriter& kj_writer, const KjTemplate<KjItems...>& kj_items, KjIndices<KjIndex...>) {
    const int kj_in_order[] = {0, (KjCodec<KjItems>::kj_write(kj_writer, get<KjIndex>(kj_items)), 0)...};
    (void)kj_in_order, (void)kj_writer, (void)kj_items;
  }
};

template <template <class...> class KjTemplate, class... KjArgs, int KjHow>
struct KjValue<KjTemplate<KjArgs...>, KjHow, typename KjIf<KjFormOf<KjTemplate>::kj_form != kj_value>::kj_type> {
  using kj_stored = KjTemplate<KjArgs...>;
  using kj_codec = KjCodec<kj_stored>;
  static constexpr bool kj_passable = kj_codec::kj_passable;
  static constexpr int kj_count = kj_codec::kj_count;

  static KILNJIT_CONSTEXPR KjRecord* kj_append(KjRecord* kj_next) {
    KjRecord* kj_end = kj_codec::kj_append(kj_next);
    kj_next->kj_const = KjHow == kj_const_reference;
    return kj_end;
  }
  static kj_stored kj_load(void* kj_packed) {
    const char* kj_bytes = *static_cast<const char**>(kj_packed);
    const bool kj_is_the_object = *kj_bytes++;
    return kj_is_the_object ? KjCodec<kj_stored, int>::kj_read(kj_bytes) : kj_codec::kj_read(kj_bytes);
  }
  // kilnjit's native core frees the buffer after reading it.
  static void kj_save(void* kj_packed, const kj_stored& kj_result) {
    KjWriter kj_measured = {nullptr, 1};
    kj_codec::kj_write(kj_measured, kj_result);
    KjWriter kj_writer = {static_cast<char*>(__builtin_calloc(kj_measured.kj_size, 1)), 1};
    kj_codec::kj_write(kj_writer, kj_result);
    *static_cast<KjWriter*>(kj_packed) = kj_writer;
  }
};
template <template <class...> class KjTemplate, class... KjArgs, int KjHow>
struct KjValue<const KjTemplate<KjArgs...>, KjHow> : KjValue<KjTemplate<KjArgs...>, KjHow> {};

// Two KjRecords describe a span: one for the span itself, and one for a pointer to its elements.
template <class KjItem, KjSize KjExtent>
struct KjSpanned {
  using kj_pointer = KjItem (*)[KjExtent];
};
template <class KjItem>
struct KjSpanned<KjItem, 0> {
  using kj_pointer = KjItem*;
};
template <template <class, KjSize> class KjTemplate, class KjItem, KjSize KjExtent, int KjHow>
struct KjValue<KjTemplate<KjItem, KjExtent>, KjHow, typename KjIf<kj_is_span<KjTemplate>()>::kj_type>
    : KjCopied<KjTemplate<KjItem, KjExtent>, void, kj_span> {
  using kj_stored = KjTemplate<KjItem, KjExtent>;
  static constexpr int kj_count = 2;
  static constexpr bool kj_is_fixed = KjExtent != KjSize(-1);

  static KILNJIT_CONSTEXPR KjRecord* kj_append(KjRecord* kj_next) {
    *kj_next = KjElement<kj_stored>::kj_describe(kj_span, 1);
    return KjParameter<typename KjSpanned<KjItem, kj_is_fixed ? KjExtent : 0>::kj_pointer>::kj_append(kj_next + 1);
  }
  static kj_stored kj_load(void* kj_packed) {
    return kj_stored(*static_cast<KjItem**>(kj_packed), kj_is_fixed ? KjExtent : static_cast<KjSize*>(kj_packed)[1]);
  }
  // A span of fixed extent stores no count, so its own bytes are not enough. Pack the address and the count explicitly.
  static void kj_save(void* kj_packed, const kj_stored& kj_span) {
    *static_cast<KjItem**>(kj_packed) = kj_span.data();
    static_cast<KjSize*>(kj_packed)[1] = kj_span.size();
  }
};

}  // namespace kilnjit_bind

#pragma pop_macro("data")
#pragma pop_macro("size")
#pragma pop_macro("get")
#pragma pop_macro("push_back")
#pragma pop_macro("reserve")
