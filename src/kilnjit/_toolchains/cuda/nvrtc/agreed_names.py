"""The C++ names that behave the same under NVRTC and nvcc, as tests/toolchains/cuda/test_auto_meaning.py verifies."""

from __future__ import annotations

import re

# Both compilers define these macros, with the same values.
MACROS = re.compile(
    r"__CUDA_ARCH(__|_FEAT_\w+|_\w*SPECIFIC__|_LIST__)|__CUDACC__|__CUDACC_VER_(MAJOR|MINOR)__|__cplusplus|__LP64__"
    r"|__NVCC_DIAG_PRAGMA_SUPPORT__"
)
# NVRTC never defines these reserved names. They belong to other platforms and tools, or are set by the user.
NOT_NVRTCS = re.compile(
    r"_WIN\d+|_MSC_\w+|_M_\w+|_DEBUG|__(APPLE|MACH|CYGWIN|MINGW\d+|ANDROID|QNX|FreeBSD|clang|CUDA|INTELLISENSE)__"
    r"|__(HIP|CLION|JETBRAINS|SYCL|INTEL|NVCOMPILER|PGI|CUDA_NO_)\w*"
)

# These traits count __int128 as an integer in libcu++ (used under NVRTC), but not in nvcc's standard library.
INTEGER_TRAITS = frozenset(
    "is_integral is_arithmetic is_signed is_unsigned is_scalar is_fundamental is_compound integral signed_integral "
    "unsigned_integral".split()
)
# These traits differ for std::pair, which is trivial in libcu++ but not in nvcc's standard library.
TRIVIALITY_TRAITS = frozenset(
    "is_trivially_copyable is_trivially_copy_assignable has_unique_object_representations".split()
)

# The suffixes _OF_ONE and _OF_TWO give the number of arguments.
MATH_OF_ONE = """
    abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb isfinite isinf
    isnan labs lgamma llabs llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round signbit sin
    sinh sqrt tan tanh tgamma trunc
""".split()
MATH_OF_TWO = "atan2 copysign fdim fmax fmin fmod hypot ldexp max min nextafter pow remainder scalbn".split()
TRAITS_OF_ONE = """
    is_abstract is_aggregate is_array is_class is_const is_copy_assignable is_copy_constructible
    is_default_constructible is_destructible is_empty is_enum is_floating_point is_function is_lvalue_reference
    is_move_assignable is_move_constructible is_null_pointer is_object is_pointer is_polymorphic is_reference
    is_rvalue_reference is_standard_layout is_trivial is_trivially_destructible is_union is_void is_volatile
    alignment_of extent rank
""".split()
_OTHERS = """
    add_const add_cv add_lvalue_reference add_pointer add_rvalue_reference add_volatile common_type conditional decay
    enable_if invoke_result make_signed make_unsigned remove_all_extents remove_const remove_cv remove_cvref
    remove_extent remove_pointer remove_reference remove_volatile type_identity underlying_type void
    bool_constant conjunction disjunction false_type integral_constant is_assignable is_base_of is_constant_evaluated
    is_constructible is_convertible is_invocable is_same negation true_type
    convertible_to derived_from floating_point invocable same_as
    as_const declval exchange forward get index_sequence index_sequence_for integer_sequence make_index_sequence
    make_integer_sequence make_pair move pair swap
    array begin data dynamic_extent end initializer_list nullopt numeric_limits optional size span
    byte nullptr ptrdiff size to_integer memcpy memset
    divides equal_to greater greater_equal less less_equal minus multiplies negate not_equal_to plus
    bit_cast bit_ceil bit_floor clamp countl_zero countr_zero endian has_single_bit popcount rotl rotr
    accumulate fma frexp gcd iota lcm modf fpclassify isgreater isgreaterequal isless islessequal isnormal isunordered
""".split()
_IN_STD = frozenset({*INTEGER_TRAITS, *TRIVIALITY_TRAITS, *MATH_OF_ONE, *MATH_OF_TWO, *TRAITS_OF_ONE, *_OTHERS})
_INTEGER_TYPE = r"u?int(_least|_fast)?(8|16|32|64|ptr|max)"


def stem(name: str) -> str:
    return re.sub(r"_[tv]$", "", name)


def is_in_std(name: str) -> bool:
    """Say whether `std::name` means the same in libcu++ as in nvcc's standard library."""
    is_float_math = name.endswith("f") and name[:-1] in (*MATH_OF_ONE, *MATH_OF_TWO, "fma")
    return stem(name) in _IN_STD or is_float_math or bool(re.fullmatch(_INTEGER_TYPE, stem(name)))
