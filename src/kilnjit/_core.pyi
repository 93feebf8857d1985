from collections.abc import Callable as _Callable
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeVar, final

_T = TypeVar("_T")

@final
class strided:
    def __new__(cls, array: object, /) -> Self: ...
    @property
    def value(self) -> Any: ...

@final
class pointer:
    def __new__(cls, array_or_address: object, /) -> Self: ...
    @property
    def value(self) -> Any: ...

@final
class CurrentStream: ...

CURRENT_STREAM: CurrentStream

@final
class Step:
    def __call__(self) -> Any: ...

@final
class TensorMap:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Indexed:
    def __getitem__(self, key: Any, /) -> Any: ...

class Callable(Indexed):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def bind(self, *args: Any, **kwargs: Any) -> Step: ...

class Forwarder:
    _target: _Callable[..., Any] | None
    _count: int
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def tensor_map(
    x: object,
    *,
    box: int | Sequence[int],
    swizzle: int = 0,
    l2_promotion: int = 0,
    oob_fill: Literal["zero", "nan"] = "zero",
    dtype: object = None,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> TensorMap: ...
def in_context(device: int, function: _Callable[[int, int], _T], /) -> _T: ...
def dtype_of_format(format: str, itemsize: int, /) -> str: ...
def open_library(path: bytes, /) -> int: ...
def read_pointer(library: int, name: str, /) -> int: ...
def stamps(paths: bytes, /) -> bytes: ...
def demangle(symbol: str, /) -> str: ...
