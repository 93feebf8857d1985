/* This is the C counterpart of bind.h. C cannot take a function type apart, so the generated code names each
   parameter's type and the compiler confirms that they are the function's. */
#pragma once
#pragma GCC system_header

/* This has the layout of KjRecord in bind.h. */
struct kilnjit_record {
  unsigned char kj_form, kj_category, kj_const, kj_rank;
  unsigned kj_size, kj_align;
  char kj_name[116];
};

#define KILNJIT_EXPORT __attribute__((visibility("default"), used))
#define KILNJIT_LABEL(id, text) KILNJIT_EXPORT char kilnjit_label_##id[] = text;

#ifdef __has_builtin
#define KILNJIT_HAS_BUILTIN(name) __has_builtin(name)
#else
#define KILNJIT_HAS_BUILTIN(name) 1
#endif

/* This gives an expression of the type. It is never evaluated, so the address is arbitrary. */
#define KILNJIT_VALUE(type) (*(type*)16)
/* The comma operator turns an array into a pointer, as a parameter list does. It also drops qualifiers. */
#define KILNJIT_DECAY(...) __typeof__(((void)0, *(__typeof__(__VA_ARGS__)*)16))
#define KILNJIT_IS_VOID(call) __builtin_types_compatible_p(__typeof__(call), void)
#define KILNJIT_OR_ZERO(call) __builtin_choose_expr(KILNJIT_IS_VOID(call), 0, call)

/* This calls `each` with every number type and its category. The categories are those of KjCategory in bind.h. */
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

/* This gives the cases of a _Generic for a type and for the pointers to it. */
#define KILNJIT_ON(type, answer) \
  type:                          \
  answer, type* : answer, const type* : answer, volatile type* : answer, const volatile type* : answer,
#define KILNJIT_SIZE_ON(type, category) KILNJIT_ON(type, sizeof(type))
#define KILNJIT_ALIGN_ON(type, category) KILNJIT_ON(type, __alignof__(type))

/* __builtin_classify_type gives 5 for a pointer, 12 for a struct and 13 for a union. */
#define KILNJIT_CLASS(type) __builtin_classify_type(KILNJIT_VALUE(type))
#define KILNJIT_IS_POINTER(type) (KILNJIT_CLASS(type) == 5)
#define KILNJIT_IS_STRUCT(type) (KILNJIT_CLASS(type) == 12 || KILNJIT_CLASS(type) == 13)
#define KILNJIT_AS_POINTER(type) __builtin_choose_expr(KILNJIT_IS_POINTER(type), KILNJIT_VALUE(type), (void*)16)

/* A pointer and its target declare the same parameter only if the target is a function. */
#define KILNJIT_TARGET(type)                                                                                   \
  __typeof__(*__builtin_choose_expr(__builtin_types_compatible_p(__typeof__(*KILNJIT_AS_POINTER(type)), void), \
                                    (char*)16, KILNJIT_AS_POINTER(type)))
#define KILNJIT_IS_FUNCTION_POINTER(type) \
  (KILNJIT_IS_POINTER(type) && __builtin_types_compatible_p(void(KILNJIT_TARGET(type)), void(type)))

/* This initialises a kilnjit_record: the form, the category, const, the rank, the size, the alignment and the name. */
#define KILNJIT_RECORD(type, is_void, text)                                                                            \
  {                                                                                                                    \
    KILNJIT_IS_POINTER(type) ? 2 : 0,                                                                                  \
        is_void ? 1                                                                                                    \
        : KILNJIT_IS_FUNCTION_POINTER(type)                                                                            \
            ? 12                                                                                                       \
            : _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_ON) void* : 1, const void* : 1, default            \
                       : KILNJIT_IS_POINTER(type) || KILNJIT_IS_STRUCT(type) ? 7 : 0),                                 \
        _Generic(1 ? KILNJIT_AS_POINTER(type) : (void*)16, const void* : 1, const volatile void* : 1, default : 0), 0, \
        _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_SIZE_ON) default                                         \
                 : KILNJIT_IS_POINTER(type) ? 0 : sizeof(type)),                                                       \
        _Generic(KILNJIT_VALUE(type), KILNJIT_NUMBERS(KILNJIT_ALIGN_ON) default                                        \
                 : KILNJIT_IS_POINTER(type) ? 0 : __alignof__(type)),                                                  \
        text                                                                                                           \
  }

/* `types` and `args` are lists in parentheses, and the expressions in `args` read kj_args.
   The remaining arguments are the parameters' records. */
#define KILNJIT_BIND(id, name, result_text, types, args, ...)                                             \
  extern void** kj_args;                                                                                  \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), __typeof__((name)args) types),            \
                 "its parameter list cannot be read");                                                    \
  typedef __typeof__(KILNJIT_OR_ZERO((name)args)) kilnjit_result_##id;                                    \
  static void kilnjit_call_##id(void** kj_args, void* kj_result) {                                        \
    (void)kj_args, (void)kj_result;                                                                       \
    __builtin_choose_expr(KILNJIT_IS_VOID((name)args), (kilnjit_callee_##id)args,                         \
                          *(kilnjit_result_##id*)kj_result = KILNJIT_OR_ZERO((kilnjit_callee_##id)args)); \
  }                                                                                                       \
  KILNJIT_EXPORT void (*kilnjit_entry_##id)(void**, void*) = kilnjit_call_##id;                           \
  KILNJIT_EXPORT struct kilnjit_record kilnjit_table_##id[] = {                                           \
      KILNJIT_RECORD(kilnjit_result_##id, KILNJIT_IS_VOID((name)args), result_text), __VA_ARGS__};
