"""Draws *probes*, which are small pieces of user code that combine the types and operations of the pruned libraries.

A probe names only three types and a few operations, because the pruner keeps whatever a source names. It tries each
operation on each pair of its types, so it reaches most overloads by conversions and argument-dependent look-up. An
invalid expression calls a fallback, and a valid one is evaluated in a function whose name holds its type. The code
is compiled, but never run.
"""

import itertools
import random
import re
from typing import NamedTuple

from tests.torch.extensions import vocabulary

_TYPES = 3
_OPERATIONS = 4
_OPERATORS = 3
# In these texts, @ stands for `__device__` or for nothing.
_TYPE_HELPERS = """
template <long N> struct Constant {};
template <class T> struct Referred;
template <class T> struct Referred<T&> { using type = T; };
template <class Reference> using TypeOf = typename Referred<Reference>::type;
"""
_FUNCTION_HELPERS = """
template <class T> @T& instance() { return *reinterpret_cast<T*>(64); }
template <class T> @T implicitly(T given) { return static_cast<T&&>(given); }
template <class Result> struct Valid {
  template <class F, class A, class B> @static void evaluate(F f, A& a, B& b) { record<Result>(f(a, b)); }
};
template <> struct Valid<void> {
  template <class F, class A, class B> @static void evaluate(F f, A& a, B& b) { f(a, b); }
};
template <class F, class A, class B> @auto attempt(F f, A& a, B& b, int) -> decltype(void(f(a, b))) {
  Valid<decltype(f(a, b))>::evaluate(f, a, b);
}
template <class F, class A, class B> @void attempt(F, A&, B&, long) { record<int>(0); }
"""
_HOST_RECORD = "template <class Result, class T> void record(T&&) {}"
# Device code is optimised and has no names, so the result's bytes and a hash of its type's name are stored.
_DEVICE_RECORD = """
template <class T> __host__ __device__ constexpr unsigned hash_of_name() {
  unsigned sum = 0;
  for (const char* letter = __PRETTY_FUNCTION__; *letter; ++letter) sum = sum * 31 + *letter;
  return sum;
}
template <class Result, class T> __device__ void record(T&& result) {
  constexpr unsigned type = hash_of_name<Result>();
  volatile unsigned* out = reinterpret_cast<unsigned*>(32);
  *out = type;
  if constexpr (!__is_empty(TypeOf<T&>))
    for (unsigned i = 0; i < sizeof(result); ++i) *out = reinterpret_cast<const volatile char*>(&result)[i];
}
"""
# Each defines the user's type OWN, from the library's types FIRST and SECOND.
_OWN_TYPES = [
    "struct OWN { @operator FIRST() const { return instance<FIRST>(); } };",
    "struct OWN { @operator FIRST&() const { return instance<FIRST>(); } };",
    "struct OWN { @explicit operator FIRST() const { return instance<FIRST>(); } };",
    "struct OWN { @operator FIRST() const { return instance<FIRST>(); } @operator SECOND() { return instance<SECOND>(); } };",
    "struct OWN { template <class T> @operator T() const { return instance<T>(); } };",
    "struct OWN { template <class T, class = decltype(T(instance<FIRST>()))> @operator T() const { return instance<T>(); } };",
    "struct OWN { @OWN(const FIRST&) {} }; @inline int operator+(OWN, OWN) { return 1; } @inline int operator==(OWN, OWN) { return 2; }",
    "struct OWN { template <class T> @OWN(const T&) {} @friend int operator*(OWN, OWN) { return 1; } @friend int abs(OWN) { return 2; } };",
    "template <class> struct OWNTag { @operator SECOND() const { return instance<SECOND>(); } }; using OWN = OWNTag<FIRST>;",
    "enum OWN { OWNValue };",
]
_DERIVED_TYPES = [
    "struct OWN : FIRST {};",
    "struct OWN : FIRST { using FIRST::FIRST; @operator SECOND() const { return instance<SECOND>(); } };",
    "template <class T> struct OWNOver : T {}; using OWN = OWNOver<FIRST>;",
    "struct OWN : FIRST {}; }\ntemplate <> struct std::hash<PROBE::OWN> : std::hash<PROBE::FIRST> {};\nnamespace PROBE {",
    "struct OWN : FIRST {}; }\ntemplate <> struct std::numeric_limits<PROBE::OWN> : std::numeric_limits<PROBE::FIRST> {};\nnamespace PROBE {",
]


class Probe(NamedTuple):
    name: str  # The probe's namespace.
    types: str
    operations: dict[str, str]  # The code of each, under a label that no other probe has.


def source(header_set, probes, labelled=False):
    """Return a source with these probes. If it is `labelled`, a compiler's messages name the probe or the operation."""
    lines = [f"#include <{header}>" for header in header_set.headers]
    for probe in probes:
        lines.append(f"namespace {probe.name} {{")
        for label, code in {probe.name: probe.types, **probe.operations}.items():
            if labelled:
                lines.append(f'#line 1 "{label}.part"')
            lines.append(code)
        lines.append("}")
    return "\n".join([*lines, ""])


def without_errors(probes, messages):
    """Drop the operations that the errors of a labelled source mention, and the probes whose types have an error."""
    mentioned = set(re.findall(r"(\w+_\d+)\.part\b", messages))
    kept = []
    for probe in probes:
        operations = {label: code for label, code in probe.operations.items() if label not in mentioned}
        has_error = re.search(rf"\b{probe.name}\.part[\d:()]+ error", messages)
        if operations and not has_error:
            kept.append(probe._replace(operations=operations))
    return kept


def describe(probe, report):
    """Return the probe's types, and the expression of each of its operations that the report mentions."""
    lines = re.findall(r"(?m)^(?:using|struct|enum|template <class.*struct) .*Type\d.*", probe.types)
    for index in sorted(set(re.findall(r"(?:Operation|run)(\d)", report))):
        lines += re.findall(r"using .*;|(?<=return ).*(?=; }, x)", probe.operations[f"{probe.name}_{index}"])
    return "\n".join(lines)


def draw(header_set, seed):
    chance = random.Random(seed)
    name = f"probe{seed}"
    on_device = header_set.is_cuda and chance.random() < 0.7
    usable = [topic for topic in vocabulary.TOPICS if topic.library in header_set.libraries]
    if on_device:
        usable = [topic for topic in usable if topic.on_device]
    # The standard library is in every set, so the others get most of the probes.
    (main,) = chance.choices(usable, [1 if topic.library == "std" else 4 for topic in usable])
    related = [topic for topic in usable if topic.kind == main.kind]

    type_topics = [main, chance.choice(related), chance.choice(chance.choice([related, usable]))]
    types = [_draw_type(chance, f"Type{index}", topic, related) for index, topic in enumerate(type_topics)]
    expressions = [chance.choice(chance.choice([main, *related]).operations) for _ in range(_OPERATIONS)]
    expressions += chance.sample(vocabulary.OPERATORS, _OPERATORS)
    if on_device:
        expressions.append(chance.choice(vocabulary.DEVICE_OPERATIONS))

    def placed(text):
        return text.replace("@", "__device__ " if on_device else "").replace("PROBE", name)

    operations = {}
    for index, expression in enumerate(expressions):
        operations[f"{name}_{index}"] = placed(_operation(chance, index, expression, on_device))
    helpers = [_TYPE_HELPERS, _DEVICE_RECORD if on_device else _HOST_RECORD, _FUNCTION_HELPERS]
    return Probe(name, placed("\n".join([*helpers, *types])), operations)


def _draw_type(chance, name, topic, related):
    """Return the code that declares `name`, as one of a topic's types or as a type of the user's that is made of one."""
    first = chance.choice(topic.classes + topic.scalars)
    if chance.random() < 0.6:
        return f"using {name} = {first}{chance.choice(['', '', '', ' const'])};"
    others = [item for other in related for item in other.classes + other.scalars if item != first]
    can_derive = first in topic.classes and not vocabulary.may_be_final(first)
    code = chance.choice(_OWN_TYPES + (_DERIVED_TYPES if can_derive else []))
    aliases = f"using {name}First = {first};\n"
    if "SECOND" in code:
        aliases += f"using {name}Second = {chance.choice(others)};\n"
    return aliases + code.replace("OWN", name).replace("FIRST", f"{name}First").replace("SECOND", f"{name}Second")


def _operation(chance, index, text, on_device):
    """Return the code that tries an operation on each pair of the probe's types, or on each type if it takes one."""
    statements, _, expression = text.rpartition("; ")
    takes_two = re.search(r"\b[bB]\b", expression)
    expression = re.sub(r"\b[AB]\b", lambda match: f"TypeOf<decltype({match[0].lower()})>", expression)
    # A method or a parameter can have the name of the function that is called, since a using-declaration hides it.
    method, parameter = "apply", "unused"
    if declared := re.fullmatch(r"using [\w:]+::(\w+)", statements):
        method, parameter = chance.choice([(declared[1], parameter), (method, declared[1]), (method, parameter)])
    pairs = itertools.product(range(_TYPES), repeat=2) if takes_two else zip(range(_TYPES), range(_TYPES), strict=True)
    calls = " ".join(f"Operation{index}::{method}(*x{first}, *x{second});" for first, second in pairs)
    parameters = ", ".join(f"Type{number}* x{number}" for number in range(_TYPES))
    return f"""struct Operation{index} {{
  template <class X, class Y> @static void {method}(X& x, Y& y, int {parameter} = 0) {{
    {{
      {statements};
      attempt([](auto& a, auto& b) -> decltype(({expression})) {{ return {expression}; }}, x, y, 0);
    }}
  }}
}};
{"__global__ " if on_device else ""}void run{index}({parameters}) {{ {calls} }}"""
