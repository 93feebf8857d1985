"""Defines Library, and the public functions `load`, `inline` and `constant`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel, unpicklable
from kilnjit._api.program import Program
from kilnjit._model import sources
from kilnjit._system import log
from kilnjit._system.paths import StrPath
from kilnjit.errors import ArgumentError, Error

if TYPE_CHECKING:
    from typing import Unpack

    from kilnjit._model.keywords import OptionKeywords


def load(paths: StrPath | Iterable[StrPath], *, lang: str | None = None, **options: Unpack[OptionKeywords]) -> Library:
    """Return a Library of the functions and kernels in one or more source files. Nothing is compiled until it is used.

    The language comes from each file's suffix, unless `lang` is given. docs/reference.md lists the options.
    """
    return Library(Program.of(sources.from_paths(paths, lang), options))


def inline(
    source: str | bytes, lang: str = "c++", *, name: str | None = None, **options: Unpack[OptionKeywords]
) -> Library:
    """Return a Library as `load` does, but for source text. `name` labels the source in messages and in the cache."""
    return Library(Program.of([sources.from_text(source, lang, name)], options))


class Library(_core.Indexed):
    """`lib.name` and `lib["ns::name"]` return a Function, and `lib.kernel("name")` returns a Kernel.

    A Library has no other public attributes, because they would hide the user's functions of the same names.
    """

    __iter__ = None

    def __init__(self, program: Program) -> None:
        self.__program = program
        self.__kernels: dict[str | None, Kernel] = {}

    def kernel(self, name: str | None = None) -> Kernel:
        """Return the `__global__` function of that name, or the only one if no name is given."""
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"kernel() needs a str, not {name!r}. For a function named kernel, use lib['kernel'].")
        if name not in self.__kernels:
            self.__kernels.setdefault(name, Kernel(self.__program, name))
        return self.__kernels[name]

    def _lookup(self, name: object) -> Function:
        if not isinstance(name, str):
            raise ArgumentError(f"a library is indexed by a function's name, but got {name!r}.")
        return Function(self.__program, name)

    def __getattr__(self, name: str) -> Function:
        # Debuggers, notebooks and pickle probe objects for names such as `_repr_html_`, which are not C++ functions.
        if name.startswith(("__", "_Library")) or (name.startswith("_") and not self.__program.mentions(name)):
            raise AttributeError(f"a Library has no attribute {name!r}. For a C++ function, use lib[{name!r}].")
        function = self[name]
        self.__dict__[name] = function  # Later look-ups find the attribute directly, and skip __getattr__.
        return function

    if TYPE_CHECKING:

        def __getitem__(self, name: str, /) -> Function: ...

    def __dir__(self) -> list[str]:
        """List the functions and kernels that the sources seem to define, for tab completion."""
        from kilnjit._api import name_errors

        return list({"kernel", *name_errors.plain_names(self.__program.sources)})

    def __reduce__(self) -> NoReturn:
        raise unpicklable(self)

    def __deepcopy__(self, memo: object) -> Library:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.Library {self.__program.sources.label}>"


def constant(library: Library, expression: str, /) -> Any:
    """Return the value of a C++ constant expression, such as "kTile" or "sizeof(Params)", as a number, bool or str.

    The compiler evaluates the expression as if it were written at the end of the source. Nothing is loaded or run.
    """
    if not isinstance(library, Library):
        raise ArgumentError(f"constant() needs a Library, but got {library!r}.")
    if not isinstance(expression, str):
        raise ArgumentError(f"constant() needs a C++ expression as a str, but got {expression!r}.")
    from kilnjit._api import queries

    try:
        return queries.constant(program_of(library), expression)
    except Error as error:
        log.hide_frames(error)
        raise


def program_of(library: Library) -> Program:
    program: Program = vars(library)["_Library__program"]
    return program
