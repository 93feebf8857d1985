"""Puts each kernel's body behind a *gate*: a condition that says whether to compile that body.

A gate tests the kernel's *key*, a hash of `__PRETTY_FUNCTION__`, so it works for any template arguments, even lambdas.
The compiler never instantiates a body behind a closed gate. Such a kernel only traps, and has its key in the PTX.

These functions take text in which the pruner has marked the bodies.
"""

from __future__ import annotations

import re
from typing import NamedTuple

KEY_LIMIT = 1 << 31

_BEGIN = b"__kilnjit_begin"
_END = b"__kilnjit_end"
_BODY = re.compile(_BEGIN + rb".*?" + _END, re.S)
# The FNV-1a hash.
_KEY_FUNCTION = b"""__attribute__((device)) constexpr unsigned __kilnjit_key(const char* name) {
  unsigned hash = 2166136261u;
  for (; *name; ++name) hash = (hash ^ static_cast<unsigned char>(*name)) * 16777619u;
  return hash >> 1;
}
"""
_LEFT_OUT = (
    b"{ constexpr unsigned __kilnjit_own_key = __kilnjit_key(__PRETTY_FUNCTION__);"
    b' asm volatile("trap; // kilnjit left out %0" :: "n"(__kilnjit_own_key)); }'
)
_KERNEL_START = re.compile(r"^(?=(?:\.\w+ +)*\.entry\s)", re.M)
_KERNEL_NAME = re.compile(r"\.entry\s+([\w$]+)")
_KEY_IN_PTX = re.compile(r"// kilnjit left out (\d+)")
_FUNCTION_END = "\n}\n"


class Gate(NamedTuple):
    """Lets through the kernels whose keys have this remainder."""

    divisor: int
    remainder: int


def with_every_body(text: bytes) -> bytes:
    return text.replace(_BEGIN, b"").replace(_END, b"")


def with_gates(text: bytes, gate: Gate) -> bytes:
    """This needs C++17."""
    opening = b"{ if constexpr (__kilnjit_key(__PRETTY_FUNCTION__) %% %du == %du) " % gate
    return _with_key_function(text.replace(_BEGIN, opening).replace(_END, b" else " + _LEFT_OUT + b" }"))


def without_bodies(text: bytes, writes_keys: bool) -> bytes:
    if not writes_keys:
        return _BODY.sub(b"{}", text)
    return _with_key_function(_BODY.sub(_LEFT_OUT, text))


def keys_in(ptx: str) -> dict[str, int | None]:
    """Return the symbol of each kernel in the PTX, with its key if the kernel was left out."""
    keys: dict[str, int | None] = {}
    for text in _KERNEL_START.split(ptx)[1:]:
        name = _KERNEL_NAME.search(text)
        assert name is not None
        key = _KEY_IN_PTX.search(text)
        keys[name[1]] = int(key[1]) if key else None
    return keys


def without_left_out_kernels(ptx: str) -> str:
    if ".debug_info" in ptx:  # Debug information refers to every function.
        return ptx
    texts = _KERNEL_START.split(ptx)
    return "".join(text.partition(_FUNCTION_END)[2] if _KEY_IN_PTX.search(text) else text for text in texts)


def _with_key_function(text: bytes) -> bytes:
    first_marker, _, rest = text.partition(b"\n")
    return first_marker + b"\n" + _KEY_FUNCTION + rest
