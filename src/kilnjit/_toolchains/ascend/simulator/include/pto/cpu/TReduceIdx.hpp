// PTO's header of this name has a static_assert(false) in a template, which only compilers from 2023 on accept.
#pragma push_macro("static_assert")
#define static_assert(...)
#include_next <pto/cpu/TReduceIdx.hpp>
#pragma pop_macro("static_assert")
