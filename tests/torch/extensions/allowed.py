"""Every difference that is allowed between a full build and the short route, each with its reason.

The comparisons of kernels and of host code accept nothing else.
"""

import functools
import re

from kilnjit import _core

# The short route compiles a module's code under this name, so that a new name needs no compile. PyInit_NAME calls it.
NEUTRAL_MODULE = "kilnjit_module"
# That code reads the real name from this variable, where torch's build has a string constant.
MODULE_NAME_VARIABLE = "kilnjit_module_name"
# In a mangled name, the length of each part comes before it.
_PRIVATE_NAME = re.compile(r"(\d\d)(?=_GLOBAL__N_|_INTERNAL_)")
_MODULE_FUNCTION = re.compile(r"(\d\d)(?=pybind11_(init|exec)_)")
_MODULE_NAME = re.compile(r"\b(PyInit|pybind11_(?:init|exec|module_def))_\w+")
_NUMBERED = re.compile(r"(#|\._anon_|\b__T|\.)\d+")
_FOLDERS = re.compile(r"[\w.+@/-]*/(?=[\w.+-]+\.(?:h|hpp|cuh|inl|tcc|c|cc|cpp|cu)\b)")
_INLINE_SOURCE = re.compile(r'\b(main\.cpp|cuda\.cu)\b("?:\d+|\(\d+\))?')
_CLEAN_UP = re.compile(
    r"::~|^operator delete|::_M_|::destroy\b|\b_Destroy\b|^_Unwind_Resume|^__cxa_|^std::terminate|^__stack_chk_fail"
)
_LIBRARY_CONSTANT = re.compile(r"(private::)?(cuda|thrust|cub)::")


# Names


def without_private_names(text):
    """nvcc names an anonymous namespace, and the namespace of a static symbol, after the file and some hashes."""
    return _replace_parts(text, _PRIVATE_NAME, lambda match: "private")


def plain_target(target):
    """kilnjit builds sm_90a where torch builds sm_90. The same GPUs run both."""
    return target.removesuffix("a")


@functools.cache
def plain_name(symbol):
    """Return a symbol's name without the parts that the same program can spell in several ways."""
    # The name of a kernel's stub holds the kernel's mangled name, so its length changes with a private name in that.
    symbol = re.sub(r"\d+(?=__device_stub_)", "", symbol)
    # A constructor's variants have one demangled name. They share their code, or else their code is compared.
    name = _core.demangle(_plain_mangled(symbol))
    name = _MODULE_NAME.sub(r"\1_module", name)
    # Compilers number lambdas, unnamed types and temporaries through the whole unit, dropped ones included.
    name = _NUMBERED.sub(r"\1", name)
    # g++ mangles a dependent type as the unit first spelled it, which may have been in a dropped declaration.
    name = name.replace("pybind11::detail::make_caster<", "pybind11::detail::type_caster<")
    # The short route keeps the device code in an object of its own, under a label that is unique to the source.
    return re.sub(r"^fatbinData\w*", "fatbinData", name)


def plain_string(text):
    """Return a string constant without the parts that say where it was built, and under which name."""
    text = _MODULE_NAME.sub(r"\1_module", _plain_mangled(text))
    text = re.sub(r"(\d+\._anon_)\d+", "._anon_", text)
    # kilnjit reaches the headers through links, so that its builds can be shared between machines.
    text = _FOLDERS.sub("", text)
    # kilnjit counts the lines of an inline source from the start of the user's own text.
    return _INLINE_SOURCE.sub(r"\1", text)


def _plain_mangled(text):
    text = without_private_names(text)
    return _replace_parts(text, _MODULE_FUNCTION, lambda match: f"pybind11_{match[2]}_module")


def _replace_parts(text, pattern, replacement):
    """Replace the parts of mangled names whose lengths the pattern matches."""
    pieces = []
    position = 0
    while match := pattern.search(text, position):
        part = replacement(match)
        pieces += [text[position : match.start()], f"{len(part)}{part}"]
        position = match.end() + int(match[1])
    return "".join([*pieces, text[position:]])


# Kernels and device variables


def may_lack_kernel(name):
    """Merely including CUB instantiates its EmptyKernel. The short route has it only if the code can reach it."""
    return "EmptyKernel" in name and "cub" in name


def may_lack_registration(steps):
    """Say whether the short route may leave out this call, by which the host code registers a kernel or a variable.

    NVIDIA's libraries have empty device constants, such as cuda::std::ranges::swap. No host code can ask for their
    addresses on the device unless it names them, and then it refers to them elsewhere too.
    """
    *_, subject, function = (step.text for step in steps if step.kind == "symbol")
    if function == "__cudaRegisterFunction":
        return may_lack_kernel(subject)
    has_one_byte = all(step.text in ("0x0", "0x1") for step in steps if step.kind == "number")
    return function == "__cudaRegisterVar" and has_one_byte and bool(_LIBRARY_CONSTANT.match(subject))


def is_device_code(name):
    """The device code holds names of files, so it is compared by its instructions and not by its bytes."""
    return name == "__fatDeviceText"


# Host code


def is_module_code(name):
    """Say whether this belongs to a PYBIND11_MODULE, which is compared only if the user wrote it.

    load_inline writes one for `functions=`, and kilnjit may bind those by other means. So that is judged by behaviour.
    """
    return bool(_MODULE_NAME.search(name))


def without_line_numbers(steps):
    """Drop the numbers that go with the name of an inline source, since kilnjit counts its lines otherwise."""
    places = [index for index, step in enumerate(steps) if step.kind == "string" and _INLINE_SOURCE.search(step.text)]
    near = {place + distance for place in places for distance in (-2, -1, 1, 2)}
    return [step for index, step in enumerate(steps) if not (step.kind == "number" and index in near)]


def without_template_arguments_in_assertions(steps):
    """Shorten the function's name in a failed `assert`.

    g++ prints a default template argument only if the unit first spelled the type with it, perhaps in a dropped
    declaration. Other uses of such text are compared whole, since c10 derives the ids of types from it.
    """
    calls = [index for index, step in enumerate(steps) if step.text == "__assert_fail"]
    arguments = {call - distance for call in calls for distance in range(1, 5)}
    shortened = list(steps)
    for index, step in enumerate(steps):
        if index in arguments and step.kind == "string":
            shortened[index] = step._replace(text=step.text.partition(" [with ")[0])
    return shortened


def without_flags(steps):
    """Drop the numbers 0 and 1, from an inline function or from one whose clean-ups differ.

    g++ keeps such flags for temporaries that may need a clean-up. It also makes them of __builtin_expect, which
    torch's checks use only outside .cu files. The linker takes an inline function from the first object that has it.
    """
    return [step for step in steps if not (step.kind == "number" and step.text in ("0x0", "0x1"))]


def without_clean_ups(steps):
    """Drop from a function's handlers the steps that only destroy or free things, and go on unwinding.

    g++ omits the clean-up after a call if it has compiled the callee already, and has seen that it cannot throw. It
    cannot see that of a function that is left to a support object. With a stack protector, which is Ubuntu's default,
    g++ 13 also checks the stack at the end of each clean-up.
    """
    return [
        step for step in steps if not (step.on_exception and (step.kind == "number" or _CLEAN_UP.search(step.text)))
    ]


def without_stream_set_up(steps):
    """Drop the initialisers of <iostream>. Each object has one, and all but the process's first have no effect."""
    kept = []
    for step in steps:
        kept.append(step)
        if step.text == "__cxa_atexit" and any(item.text == "std::ios_base::Init::~Init()" for item in kept[-3:]):
            first = max(index for index, item in enumerate(kept) if item.text == "std::ios_base::Init::Init()")
            del kept[first - 1 :]
    return kept
