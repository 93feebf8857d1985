"""The types and operations from which probes are drawn, by topic, and the sets of headers that declare them.

An operation is an expression in the values `a` and `b`, whose types are `A` and `B`. It need not be valid for them.
Statements may come before it, each ending in a semicolon. `instance<T>()` gives a T&, and `Constant<N>` carries a number
in its type. A type written with decltype is one that the probe uses without naming it.
"""

import re
from typing import NamedTuple


class Topic(NamedTuple):
    """`kind` groups the topics whose types and operations are likely to fit together."""

    kind: str
    library: str
    classes: list[str]
    scalars: list[str]  # Nothing can be derived from these.
    operations: list[str]
    on_device: bool = False


class HeaderSet(NamedTuple):
    headers: list[str]
    libraries: set[str]
    flags: tuple[str, ...] = ()

    @property
    def is_cuda(self):
        return "cuda" in self.libraries


def _items(text):
    """Split a list whose items are set apart by line ends, or by two spaces."""
    return [item.strip() for line in text.splitlines() for item in line.split("  ") if item.strip()]


def _topic(kind, library, classes="", scalars="", operations="", calls=(), on_device=False):
    return Topic(kind, library, _items(classes), _items(scalars), [*_items(operations), *calls], on_device)


def _calls(namespace, arguments, names):
    """Return calls of these functions, with each way of looking them up."""
    forms = ["{name}({arguments})", "{namespace}::{name}({arguments})"]
    if namespace:
        forms.append("using {namespace}::{name}; {name}({arguments})")
        forms.append("using namespace {namespace}; {name}({arguments})")
    return [
        form.format(namespace=namespace, name=name, arguments=arguments) for name in names.split() for form in forms
    ]


def may_be_final(name):
    return bool(re.search("Device|Stream|TypeMeta|IValue|List|Dict|indexing|KeySet|ArrayRef|decltype", name))


# These suit every topic.
OPERATORS = _items("""
    a + b  a - b  a * b  a / b  a % b  a == b  a != b  a < b  a >= b  a & b  a | b  a ^ b  a << b  a && b
    a += b  a -= b  a *= b  a /= b  a |= b  a = b  -a  +a  !a  ~a  ++a  a--  *a  a[b]  a(b)  true ? a : b
    a + 1  2.0f * a  a / 2.0  a == 0  1L < a  a == nullptr  (a + b) * a  -a < b
    A(b)  A{b}  A{a, b}  static_cast<A>(b)  static_cast<bool>(a)  static_cast<double>(a)  a = {}  a = {b}
    implicitly<A>(b)  implicitly<const A&>(b)  implicitly<A>(static_cast<B&&>(b))  Constant<std::is_nothrow_constructible_v<A, B>>{}
    Constant<sizeof(A) * 100 + alignof(A)>{}  Constant<std::is_trivially_copyable_v<A> + 2 * std::is_polymorphic_v<A>>{}
""")

_ONE_ARGUMENT = "abs fabs sqrt exp log log2 log1p tanh sin floor round isnan isinf signbit erf"
_TWO_ARGUMENTS = "pow fmod atan2 copysign fmax hypot nextafter"

TOPICS = [
    _topic(
        "numbers",
        "std",
        scalars="bool  char  short  int  unsigned  long  unsigned long long  float  double",
        calls=[
            *_calls("", "a", _ONE_ARGUMENT),
            *_calls("", "a, b", _TWO_ARGUMENTS),
            *_calls("std", "a", _ONE_ARGUMENT),
        ],
        on_device=True,
    ),
    _topic(
        "numbers",
        "std",
        classes="std::complex<float>  std::complex<double>  std::integral_constant<int,3>",
        scalars="long double  std::byte",
        operations="""
            std::numeric_limits<A>::max()  std::numeric_limits<A>::epsilon()  std::numeric_limits<const A>::lowest()
            Constant<std::numeric_limits<A>::digits>{}  Constant<std::numeric_limits<A>::is_specialized>{}
            Constant<std::is_floating_point<A>::value + 2 * std::is_arithmetic_v<A> + 4 * std::is_signed_v<A>>{}
            instance<std::common_type_t<A, B>>()  std::to_string(a)  std::clamp(a, b, b)  std::div(a, b)
            using namespace std::complex_literals; a * 1.0if
            using std::literals::operator""i; 2.0i + a
        """,
        calls=[*_calls("std", "a, b", f"{_TWO_ARGUMENTS} max min"), *_calls("std", "a", "real norm conj arg")],
    ),
    _topic(
        "values",
        "std",
        classes="""
            std::string  std::string_view  std::vector<long>  std::vector<bool>  std::array<long,2>  std::optional<long>
            std::pair<int,double>  std::tuple<int,double>  std::variant<long,double>  std::shared_ptr<int>
            std::map<std::string,int>  std::function<int(int)>  std::reference_wrapper<long>  std::bitset<8>
            std::error_code  std::nullopt_t  std::initializer_list<long>  std::runtime_error
            decltype(instance<std::vector<long>>().begin())  decltype(instance<std::vector<bool>>()[0])  decltype(std::setw(1))
        """,
        scalars="const char*  void*  long  double  std::errc  decltype(nullptr)",
        operations="""
            instance<std::ostream>() << a  instance<std::istream>() >> a  std::ostringstream() << a  std::cout << a << b
            std::hash<A>{}(b)  Constant<std::tuple_size<A>::value>{}  instance<typename std::tuple_element<0, A>::type>()
            std::get<0>(a)  std::get<double>(a)  using std::get; get<1>(a)
            instance<typename std::iterator_traits<A>::value_type>()  std::make_tuple(a, b)  std::optional<A>(b)
            Constant<std::is_convertible_v<A, B> + 2 * std::is_constructible_v<A, B> + 4 * std::is_assignable_v<A&, B>>{}
            Constant<std::is_nothrow_swappable_v<A> + 2 * std::is_nothrow_move_constructible_v<A>>{}
            Constant<std::uses_allocator<A, std::allocator<long>>::value + 2 * std::is_error_code_enum<A>::value>{}
            std::less<>{}(a, b)  std::plus<>{}(a, b)  std::equal_to<>{}(a, b)  std::invoke(a, b)
            using namespace std::literals; a + "text"s
            using std::string_view_literals::operator""sv; a == "text"sv
            using namespace std::rel_ops; a > a
            using std::rel_ops::operator<=; a <= a
        """,
        calls=[*_calls("std", "a, b", "swap distance"), *_calls("std", "a", "begin size data make_error_code stoi")],
    ),
    _topic(
        "times",
        "std",
        classes="""
            std::chrono::milliseconds  std::chrono::duration<double>  std::chrono::steady_clock::time_point
            decltype(std::chrono::system_clock::now())  decltype(std::chrono::steady_clock::now().time_since_epoch())
        """,
        scalars="int  double",
        operations="""
            std::chrono::duration_cast<std::chrono::seconds>(a)  std::chrono::floor<std::chrono::seconds>(a)
            instance<std::common_type_t<A, B>>()  A::max()  (a - b).count()  instance<std::ostream>() << a
            using namespace std::chrono_literals; a + 5ms
            using std::chrono_literals::operator""s; 1.5s < a
        """,
        calls=_calls("std::chrono", "a", "abs"),
    ),
    _topic(
        "numbers",
        "c10",
        classes="c10::Half  c10::BFloat16  c10::Float8_e4m3fn  c10::Float8_e5m2  c10::complex<float>  c10::complex<double>",
        operations="c10::convert<float>(a + b)  Constant<c10::is_complex<A>::value>{}  instance<at::opmath_type<A>>()",
        on_device=True,
    ),
    _topic(
        "numbers",
        "c10",
        classes="""
            c10::Scalar  c10::SymInt  c10::SymFloat  c10::SymBool  c10::complex<c10::Half>
            decltype(instance<c10::Scalar>().toHalf())  decltype(instance<c10::Scalar>().toBFloat16())
            decltype(instance<c10::Scalar>().toSymInt())  decltype(instance<c10::Scalar>().toComplexFloat())
        """,
        operations="""
            instance<std::ostream>() << a  c10::Scalar(a)  implicitly<c10::SymInt>(a)  std::hash<A>{}(b)
            Constant<int(c10::CppTypeToScalarType<A>::value)>{}  instance<typename c10::scalar_value_type<A>::type>()
            a.toDouble()  a.equal(b)  a.sym_lt(b)
            using namespace c10::complex_literals; a * 2.0_if
        """,
    ),
    _topic(
        "values",
        "c10",
        classes="""
            c10::Device  c10::IntArrayRef  c10::SymIntArrayRef  c10::OptionalIntArrayRef  c10::TensorOptions  c10::Stream
            c10::SmallVector<long,4>  c10::DispatchKeySet  caffe2::TypeMeta  std::optional<c10::ScalarType>  c10::Scalar
            decltype(instance<c10::TensorOptions>().dtype())  decltype(instance<c10::TensorOptions>().device())
            decltype(instance<c10::TensorOptions>().device_opt())
        """,
        scalars="""
            c10::ScalarType  c10::DeviceType  c10::Layout  c10::MemoryFormat  c10::DispatchKey
            decltype(instance<c10::Device>().type())  decltype(instance<c10::TensorOptions>().layout())
        """,
        operations="""
            instance<std::ostream>() << a  c10::TensorOptions(a)  c10::TensorOptions().dtype(a).device(b)
            implicitly<c10::IntArrayRef>(a)  implicitly<c10::Device>(a)  c10::IntArrayRef({a, b})  a.has(b)
        """,
        calls=_calls("c10", "a", "toString elementSize isFloatingType dtype device"),
    ),
    _topic(
        "tensors",
        "torch",
        classes="""
            at::Tensor  torch::Tensor  at::TensorBase  at::TensorList  std::optional<at::Tensor>  std::vector<at::Tensor>
            c10::IValue  c10::List<long>  c10::Dict<std::string,at::Tensor>  at::Scalar  at::Half  at::indexing::Slice
            at::indexing::TensorIndex  at::Generator  at::TensorOptions  std::vector<long>  std::string  c10::SymInt
            decltype(instance<at::Tensor>().sizes())  decltype(instance<at::Tensor>().item())  decltype(instance<at::Tensor>().dtype())
            decltype(instance<at::Tensor>().options())  decltype(instance<at::Tensor>().sym_numel())
            decltype(instance<at::Tensor>().max(0))  decltype(instance<at::Tensor>().type())  decltype(instance<at::Tensor>().storage())
            decltype(instance<c10::IValue>().toList()[0])  decltype(instance<c10::IValue>().type())
        """,
        scalars="int  long  double  bool  const char*  at::ScalarType  decltype(instance<at::Tensor>().scalar_type())",
        operations="""
            instance<std::ostream>() << a  c10::IValue(a)  implicitly<c10::IValue>(a)  implicitly<at::Scalar>(a)
            a.to(b)  a.add(b)  a.mul_(b)  a.sum(b)  a.view(b)  a.view({b, b})  a.index({b})  a.fill_(b)  a.size(b)  a.split(b)
            a.index_put_({0}, b)  a.clamp(b)  a.new_zeros({2}, b)  a.push_back(b)  instance<at::Tensor>() * a
            torch::tensor(a)  torch::tensor({a, b})  torch::zeros({2}, a)  torch::full({a}, b)  at::where(a, b, b)
            torch::from_blob(nullptr, a, b)  std::hash<A>{}(b)
        """,
        calls=[
            *_calls("at", "a", "abs sqrt relu sum max zeros ones_like cat"),
            *_calls("torch", "a", "exp zeros_like ones arange"),
            *_calls("at", "a, b", "add pow max matmul fmod equal"),
            *_calls("std", "a, b", "swap pow max"),
            *_calls("std", "a", "abs sqrt exp log2 isnan"),
        ],
    ),
    _topic(
        "python",
        "pybind11",
        classes="""
            pybind11::handle  pybind11::object  pybind11::int_  pybind11::float_  pybind11::str  pybind11::bytes
            pybind11::list  pybind11::dict  pybind11::tuple  pybind11::none  pybind11::function  pybind11::arg
            decltype(instance<pybind11::object>().attr("name"))  decltype(instance<pybind11::list>()[0])
            std::string  std::string_view  std::vector<long>  std::optional<double>  std::pair<int,double>
            std::array<long,2>  std::map<std::string,int>  std::variant<long,double>  std::complex<double>
            std::chrono::milliseconds  std::function<int(int)>  std::tuple<>
        """,
        scalars="int  unsigned long  double  bool  char  const char*",
        operations="""
            pybind11::cast(a)  pybind11::cast<A>(pybind11::handle())  pybind11::object().cast<A>()
            pybind11::make_tuple(a, b)  pybind11::isinstance<A>(b)  pybind11::list().append(a)  pybind11::str(a)
            pybind11::int_(a)  implicitly<pybind11::object>(a)  pybind11::dict()["key"] = a  pybind11::arg("name") = a
            pybind11::cpp_function(&implicitly<A>)
            Constant<sizeof(pybind11::detail::make_caster<A>)>{}  instance<std::ostream>() << a  a.is(b)  a.contains(b)
            using namespace pybind11::literals; "name"_a = a
        """,
        calls=[*_calls("pybind11", "a", "len repr hash"), *_calls("pybind11", "a, b", "getattr hasattr")],
    ),
    _topic(
        "python",
        "torch",
        classes="""
            at::Tensor  at::Device  at::IntArrayRef  at::Scalar  c10::SymInt  c10::SymFloat  at::Generator  at::Storage
            c10::Stream  c10::complex<float>  at::Half  std::optional<at::Tensor>  std::vector<at::Tensor>
            decltype(instance<at::Tensor>().sizes())  decltype(instance<at::Tensor>().device())
            decltype(instance<at::Tensor>().max(0))  decltype(instance<at::Tensor>().sym_sizes())
        """,
        scalars="at::ScalarType  at::MemoryFormat  c10::DispatchKey  decltype(instance<at::Tensor>().scalar_type())",
        operations="pybind11::cpp_function(torch::wrap_pybind_function(implicitly<A>))",
    ),
    _topic(
        "numbers",
        "cuda",
        classes="""
            __half  half2  __nv_bfloat16  __nv_bfloat162  __half_raw  __nv_fp8_e4m3  float2  float4  int2  dim3  uint3
            cuFloatComplex  cuda::std::complex<float>  cuda::std::complex<double>  thrust::complex<float>
            decltype(__float2half(0))  decltype(__float2bfloat16(0))  decltype(__floats2half2_rn(0,0))
        """,
        operations="""
            a.x + b  __half2float(a)  __float2half(a)  __bfloat162float(a)  __low2float(a)  make_float2(a, b)  cuCmulf(a, b)
            cuda::std::numeric_limits<A>::max()  Constant<cuda::std::numeric_limits<A>::digits>{}
            Constant<cuda::std::is_floating_point<A>::value>{}  instance<cuda::std::common_type_t<A, B>>()
        """,
        calls=[
            *_calls("", "a, b", "max min __hadd __hmul __hmax __hlt __hadd2 __heq2"),
            *_calls("", "a", "__habs __hneg __hisnan rsqrt"),
            *_calls("cuda::std", "a", "abs sqrt exp isnan real"),
            *_calls("cuda::std", "a, b", "pow swap"),
            *_calls("thrust", "a", "abs exp"),
        ],
        on_device=True,
    ),
]
# Host code cannot call these.
DEVICE_OPERATIONS = _items("""
    atomicAdd(&a, b)  atomicMax(&a, b)  __shfl_xor_sync(~0u, a, 1)  __shfl_down_sync(~0u, a, b)  __ldg(&a)  __ldcs(&a)
    hexp(a)  h2exp(a)  hsqrt(a)  __expf(a)  __hfma(a, b, b)  __hfma2(a, b, b)
""")

_STD = """
    algorithm array bitset chrono cmath complex cstdlib functional iomanip iostream limits map math.h memory
    optional sstream stdlib.h string system_error tuple utility variant vector
""".split()
_C10 = """
    c10/core/Scalar.h c10/core/Stream.h c10/core/SymIntArrayRef.h c10/core/TensorOptions.h c10/util/BFloat16-math.h
    c10/util/OptionalArrayRef.h c10/util/TypeCast.h ATen/OpMathType.h
""".split()
_PYBIND11 = [f"pybind11/{name}.h" for name in ("pybind11", "stl", "complex", "chrono", "functional")]
_CUDA = "cuda_fp16.h cuda_bf16.h cuda_fp8.h cuComplex.h cuda/std/complex cuda/std/limits thrust/complex.h".split()
# torch's flags take these operators and conversions away, and many extensions put them back.
_HALF_OPERATORS = tuple(
    f"-U__CUDA_NO_{name}__"
    for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
)

HEADER_SETS = {
    "std": HeaderSet(_STD, {"std"}),
    "c10": HeaderSet([*_C10, *_STD], {"std", "c10"}),
    "pybind11": HeaderSet([*_PYBIND11, *_STD], {"std", "pybind11"}),
    "torch": HeaderSet(["torch/extension.h", *_C10, *_PYBIND11, *_STD], {"std", "c10", "pybind11", "torch"}),
    "cuda": HeaderSet([*_CUDA, *_STD], {"std", "cuda"}, _HALF_OPERATORS),
    "cuda-c10": HeaderSet([*_CUDA, *_C10, *_STD], {"std", "c10", "cuda"}),
    "cuda-torch": HeaderSet(
        ["torch/extension.h", *_CUDA, *_C10, *_PYBIND11, *_STD],
        {"std", "c10", "pybind11", "torch", "cuda"},
        _HALF_OPERATORS,
    ),
}
