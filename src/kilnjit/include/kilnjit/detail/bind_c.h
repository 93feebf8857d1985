/* The C counterpart of bind.h. C cannot extract the parameter types from a function's type, so the generated code
   spells out the types that a scan of the source found, and the compiler confirms them. */
#pragma once
#pragma GCC system_header

/* Has the layout of KjRecord in bind.h. */
struct kilnjit_record {
  unsigned char kj_form, kj_category, kj_const, kj_rank;
  unsigned kj_size, kj_align;
  char kj_name[112];
  unsigned kj_extent;
};

#define KILNJIT_EXPORT __attribute__((visibility("default"), used))
#define KILNJIT_TEXT(name, text) KILNJIT_EXPORT char kilnjit_##name[] = text;

#ifdef __has_builtin
#define KILNJIT_HAS_BUILTIN(name) __has_builtin(name)
#else
#define KILNJIT_HAS_BUILTIN(name) 1
#endif

/* Expands to an expression of type `type`. The expression is never evaluated, so the address is arbitrary. */
#define KILNJIT_VALUE(type) (*(type*)16)
/* The comma operator turns an array into a pointer, as a parameter list does. It also drops qualifiers. */
#define KILNJIT_DECAY(...) __typeof__(((void)0, *(__typeof__(__VA_ARGS__)*)16))
#define KILNJIT_IS_VOID(call) __builtin_types_compatible_p(__typeof__(call), void)
#define KILNJIT_OR_ZERO(call) __builtin_choose_expr(KILNJIT_IS_VOID(call), 0, call)

/* Calls `each` with every number type and its category. The categories are those of KjCategory in bind.h. */
#define KILNJIT_NUMBERS(each)                                                                          \
  each(_Bool, 2) each(signed char, 3) each(short, 3) each(int, 3) each(long, 3) each(long long, 3)     \
      each(unsigned char, 4) each(unsigned short, 4) each(unsigned, 4) each(unsigned long, 4)          \
          each(unsigned long long, 4) each(char, (char)-1 < 0 ? 5 : 10) each(float, 6) each(double, 6) \
              each(long double, 6) each(float _Complex, 9) each(double _Complex, 9) KILNJIT_HALF(each) \
                  KILNJIT_QUAD(each)
#ifdef __FLT16_MAX__
#define KILNJIT_HALF(each) each(_Float16, 6)
#else
#define KILNJIT_HALF(each)
#endif

#if defined(__SIZEOF_FLOAT128__) && defined(__x86_64__)
#define KILNJIT_QUAD(each) each(__float128, 13)
#else
#define KILNJIT_QUAD(each)
#endif

/* Expands to the _Generic cases for `type` and for pointers to `type`. */
#define KILNJIT_ON(type, answer) \
  type:                          \
  answer, type* : answer, const type* : answer, volatile type* : answer, const volatile type* : answer,
#define KILNJIT_SIZE_ON(type, category) KILNJIT_ON(type, sizeof(type))
#define KILNJIT_ALIGN_ON(type, category) KILNJIT_ON(type, __alignof__(type))

/* __builtin_classify_type returns 5 for a pointer, 12 for a struct and 13 for a union. */
#define KILNJIT_CLASS(type) __builtin_classify_type(KILNJIT_VALUE(type))
#define KILNJIT_IS_POINTER(type) (KILNJIT_CLASS(type) == 5)
#define KILNJIT_IS_STRUCT(type) (KILNJIT_CLASS(type) == 12 || KILNJIT_CLASS(type) == 13)
#define KILNJIT_AS_POINTER(type) __builtin_choose_expr(KILNJIT_IS_POINTER(type), KILNJIT_VALUE(type), (void*)16)

/* Detects function pointers: `void(T)` and `void(T*)` are the same type only if T is a function type. */
#define KILNJIT_TARGET(type)                                                                                   \
  __typeof__(*__builtin_choose_expr(__builtin_types_compatible_p(__typeof__(*KILNJIT_AS_POINTER(type)), void), \
                                    (char*)16, KILNJIT_AS_POINTER(type)))
#define KILNJIT_IS_FUNCTION_POINTER(type) \
  (KILNJIT_IS_POINTER(type) && __builtin_types_compatible_p(void(KILNJIT_TARGET(type)), void(type)))

/* Initialises a kilnjit_record. The `pointee_*` arguments apply only to a pointer whose target is not a number. */
#define KILNJIT_RECORD_WITH(type, is_void, text, extent, pointee_category, pointee_size, pointee_align)                \
  {                                                                                                                    \
    KILNJIT_IS_POINTER(type) ? 2 : 0,                                                                                  \
        is_void ? 1                                                                                                    \
        : KILNJIT_IS_FUNCTION_POINTER(type)                                                                            \
            ? 12                                                                                                       \
            : _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_ON) void* : 1, const void* : 1, default            \
                       : KILNJIT_IS_POINTER(type) ? pointee_category : KILNJIT_IS_STRUCT(type) ? 7 : 0),               \
        _Generic(1 ? KILNJIT_AS_POINTER(type) : (void*)16, const void* : 1, const volatile void* : 1, default : 0), 0, \
        _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_SIZE_ON) void* : 0, const void* : 0, default             \
                 : KILNJIT_IS_POINTER(type) ? pointee_size : sizeof(type)),                                            \
        _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_ALIGN_ON) default                                        \
                 : KILNJIT_IS_POINTER(type) ? pointee_align : __alignof__(type)),                                      \
        text, extent                                                                                                   \
  }
#define KILNJIT_RECORD(type, is_void, text) KILNJIT_RECORD_WITH(type, is_void, text, 0, 7, 0, 0)

/* Only arrays and functions decay to pointers. A function type T decays to T*, and an array type does not. */
#define KILNJIT_IS_ARRAY(type)                                                     \
  (!__builtin_types_compatible_p(type, KILNJIT_DECAY(type)) && KILNJIT_IS_POINTER(type) && \
   !__builtin_types_compatible_p(type*, KILNJIT_DECAY(type)))

/* Defines `result` as a pointer to the elements if `type` points to arrays, and otherwise as `type`. */
#define KILNJIT_FLATTEN(type, result)                                                                        \
  typedef KILNJIT_TARGET(type) result##_target;                                                              \
  typedef __typeof__(__builtin_choose_expr(KILNJIT_IS_ARRAY(result##_target), *(KILNJIT_DECAY(result##_target)*)16, \
                                           KILNJIT_VALUE(type))) result;

/* Exports a record that describes what a pointer parameter points to. The target must be a complete type. */
#define KILNJIT_MEASURE(id, type, text)                                                                      \
  KILNJIT_FLATTEN(type, kilnjit_flat1_##id)                                                                  \
  KILNJIT_FLATTEN(kilnjit_flat1_##id, kilnjit_flat2_##id)                                                    \
  KILNJIT_FLATTEN(kilnjit_flat2_##id, kilnjit_flat_##id)                                                     \
  typedef KILNJIT_TARGET(kilnjit_flat_##id) kilnjit_element_##id;                                            \
  KILNJIT_EXPORT struct kilnjit_record kilnjit_target_##id = KILNJIT_RECORD_WITH(                            \
      kilnjit_flat_##id, 0, text,                                                                            \
      __builtin_types_compatible_p(type, kilnjit_flat_##id)                                                  \
          ? 0                                                                                                \
          : sizeof(kilnjit_flat1_##id##_target) / (sizeof(kilnjit_element_##id) ?: 1),                       \
      KILNJIT_IS_POINTER(kilnjit_element_##id) && !KILNJIT_IS_ARRAY(kilnjit_element_##id) ? 8 : 7,           \
      sizeof(kilnjit_element_##id), __alignof__(kilnjit_element_##id));

/* Defines `type`_size as an array's size in bytes, or as 0 for any other type. An array of unknown bound also gets 0.
   Only such an array is compatible with both an array of length 1 and an array of length 2. */
#define KILNJIT_SIZE_IF_ARRAY(type)                                                                                  \
  typedef __typeof__(*__builtin_choose_expr(KILNJIT_IS_ARRAY(type), (type*)16, (char(*)[])16)) type##_array;         \
  typedef __typeof__((*(type##_array*)16)[0]) type##_element;                                                        \
  typedef __typeof__(*__builtin_choose_expr(__builtin_types_compatible_p(type##_array, type##_element[1]) &&         \
                                                __builtin_types_compatible_p(type##_array, type##_element[2]),       \
                                            (char(*)[0])16, (type##_array*)16)) type##_bounded;                      \
  enum { type##_size = sizeof(type##_bounded) };
/* Expands to an array parameter's size in bytes. For `float x[8][4]`, pass the type `float[][4]` and the bound 8. */
#define KILNJIT_SIZE_WITH_BOUND(type, ...) \
  (__builtin_constant_p(__VA_ARGS__) ? (__VA_ARGS__) * sizeof((*(type*)16)[0]) : 0)

/* Tests whether a declaration found by the source scan matches the function. See KjVerdict in bind.h. */
#define KILNJIT_TEST(id, function, name, types, ...)           \
  KILNJIT_EXPORT unsigned long long kilnjit_verdict_##id[] = { \
      __builtin_types_compatible_p(__typeof__(name), kilnjit_returned_##function types), __VA_ARGS__};

/* Binds one function. `types` and `args` are lists in parentheses, and the expressions in `args` read kj_args.
   The remaining arguments are the parameters' records. */
#define KILNJIT_BIND(id, name, result_text, types, args, ...)                                             \
  extern void** kj_args;                                                                                  \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), __typeof__((name)args) types),            \
                 "its parameter list cannot be read");                                                    \
  typedef __typeof__((name)args) kilnjit_returned_##id;                                                   \
  typedef __typeof__(KILNJIT_OR_ZERO((name)args)) kilnjit_result_##id;                                    \
  static void kilnjit_call_##id(void** kj_args, void* kj_result) {                                        \
    (void)kj_args, (void)kj_result;                                                                       \
    __builtin_choose_expr(KILNJIT_IS_VOID((name)args), (kilnjit_callee_##id)args,                         \
                          *(kilnjit_result_##id*)kj_result = KILNJIT_OR_ZERO((kilnjit_callee_##id)args)); \
  }                                                                                                       \
  KILNJIT_EXPORT void (*kilnjit_entry_##id)(void**, void*) = kilnjit_call_##id;                           \
  KILNJIT_EXPORT struct kilnjit_record kilnjit_table_##id[] = {                                           \
      KILNJIT_RECORD(kilnjit_result_##id, KILNJIT_IS_VOID((name)args), result_text), __VA_ARGS__};
