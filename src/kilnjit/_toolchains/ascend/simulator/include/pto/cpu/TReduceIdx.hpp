// Wraps the PTO library's header, to disable a static_assert(false) in a template, which pre-2023 compilers reject.
#pragma push_macro("static_assert")
#define static_assert(...)
#include_next <pto/cpu/TReduceIdx.hpp>
#pragma pop_macro("static_assert")
