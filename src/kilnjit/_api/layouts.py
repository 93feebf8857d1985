"""Supplies the memory layouts of C++ types to the code that converts arguments, for example a dict into a struct."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._api.binary import Binary
from kilnjit._api.program import Program
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.signature import Type
from kilnjit.errors import UnfitError

if TYPE_CHECKING:
    from kilnjit._model.layout import Layout


class CompiledLayouts:
    """Asks the compiler, on demand, for the layouts of the types that one function or kernel uses."""

    def __init__(self, program: Program, binary: Binary, entry: EntryPoint) -> None:
        self.library: object = program
        self._subject = (program, binary, entry)

    def of(self, type: Type) -> Layout:
        from kilnjit._api import queries

        return queries.layout(*self._subject, type)

    def resolved_target(self, type: Type) -> str:
        from kilnjit._api import queries

        return queries.resolved_target(*self._subject, type)


class NoLayouts:
    """Stands in for CompiledLayouts when a binary's source is not available."""

    library: object = None

    def of(self, type: Type) -> Layout:
        raise UnfitError(f"the definition of {type.text} is not known without the library's source.")

    def resolved_target(self, type: Type) -> str:
        return type.text
