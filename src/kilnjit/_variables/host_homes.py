"""Matches a new host binary's definitions with those of earlier binaries, as a linker would for one program.

The first definition of a symbol is its *home*. Later binaries must use a variable's home. Where possible they also use
the homes of constants and functions, because code may compare their addresses with a pointer in a shared variable.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

from kilnjit._cpp.host_image import CONSTANT, FUNCTION, LIBRARYS_VARIABLE, VARIABLE, Definition, HostImage
from kilnjit._cpp.host_references import Node
from kilnjit._system import elf
from kilnjit._variables import repointing
from kilnjit._variables.instance import Instance
from kilnjit._variables.repointing import CannotRepoint

_NOT_SHAREABLE = "one binary was not built to share variables. If it is from an older bundle, rebuild the bundle"
_FIXED = "one binary hard-codes the address of {}. That happens in a static library, with `target_clones`, and on Arm"
_AMBIGUOUS = "the name {} may mean several variables. That happens in a static library, and inside a C function"


class Home(NamedTuple):
    """The first loaded definition of a symbol, which later binaries use in place of their own."""

    instance: Instance
    image: HostImage
    definition: Definition

    @property
    def address(self) -> int:
        return self.instance.library.base + int(self.definition.node)


class Homes:
    """The Home of each symbol in a library's host binaries."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[object, str], list[Home]] = collections.defaultdict(list)

    def add(self, instance: Instance, image: HostImage, is_unshared: bool) -> None:
        """Register a binary's new symbols, or only its variables if it uses no earlier homes (`is_unshared`)."""
        for definition in image.variables if is_unshared else [*image.definitions, *image.kernels.values()]:
            homes = self._by_name[_scope(instance, definition), definition.name]
            if not any(home.definition.unit == definition.unit for home in homes):
                homes.append(Home(instance, image, definition))

    def choose(self, instance: Instance, image: HostImage, shares_thread_locals: bool) -> dict[int, Home]:
        """Return {offset: home} for the definitions to replace. Raise CannotRepoint if a variable is unshareable."""
        shares_functions = shares_thread_locals and not (image.has_foreign_code or image.kernels)
        wanted = [item for item in image.definitions if _is_wanted(item, image, shares_functions)]
        wanted += _kernels_without_variables(instance, image)
        homes = {}
        for definition in wanted:
            if home := self._home_of(instance, image, definition):
                homes[int(definition.node)] = home
        by_node = {item.node: item for item in wanted}
        while fixed := repointing.immovable(image, instance.library.base, addresses_of(homes)):
            for node in fixed:
                if by_node[node].kind == VARIABLE and all(by_node[other].kind == VARIABLE for other in fixed):
                    raise CannotRepoint(_FIXED.format(by_node[node].name))
                if by_node[node].kind == LIBRARYS_VARIABLE and node in image.at_load:
                    raise CannotRepoint(_FIXED.format(by_node[node].name))
                if by_node[node].kind == LIBRARYS_VARIABLE and shares_functions:
                    return self.choose(instance, image, shares_thread_locals=False)
            homes = {node: home for node, home in homes.items() if node not in fixed or by_node[node].kind == VARIABLE}
        return homes

    def _home_of(self, instance: Instance, image: HostImage, definition: Definition) -> Home | None:
        for home in self._by_name.get((_scope(instance, definition), definition.name), ()):
            other = home.definition
            if other.unit and definition.unit and other.unit != definition.unit:
                continue
            has_same_size = other.size == definition.size or definition.kind == FUNCTION
            is_same = has_same_size and (other.unit, other.kind) == (definition.unit, definition.kind)
            is_shareable = image.is_shareable and home.image.is_shareable
            if is_shareable and is_same and other.is_certain and definition.is_certain and not other.is_thread_local:
                return home
            if definition.kind == VARIABLE:
                raise CannotRepoint(_AMBIGUOUS.format(definition.name) if is_shareable else _NOT_SHAREABLE)
        return None


def addresses_of(homes: dict[int, Home]) -> dict[int, int]:
    return {offset: home.address for offset, home in homes.items()}


def _scope(instance: Instance, definition: Definition) -> object:
    """Return the build options that two binaries must agree on to share this definition."""
    if definition.kind in (VARIABLE, LIBRARYS_VARIABLE):
        return instance.meaning
    recipe = instance.recipe
    return instance.meaning, recipe.features, recipe.target, recipe.compiler, recipe.flags, recipe.host_flags


def _is_wanted(definition: Definition, image: HostImage, shares_functions: bool) -> bool:
    """Say whether to share a definition.

    `shares_functions` is true if another binary's copy of a function would use the same state as this binary's copy.
    """
    if definition.is_thread_local:
        return False
    if definition.kind == LIBRARYS_VARIABLE:
        return shares_functions or definition.node in image.at_load
    if definition.kind == CONSTANT:
        return shares_functions or not _leads_to_code(image, definition.node)
    if definition.kind == FUNCTION:
        # clang may specialise a static function for its callers without renaming it, so two copies can differ.
        return shares_functions and not (definition.unit and image.is_from_clang)
    return True


def _leads_to_code(image: HostImage, node: Node) -> bool:
    symbols = [image.symbol_at[item] for item in image.reached_from([node]) if isinstance(item, int)]
    return any(symbol.type == elf.FUNCTION for symbol in symbols)


def _kernels_without_variables(instance: Instance, image: HostImage) -> list[Definition]:
    """Return the kernels that use no variable. Their copies in different binaries are interchangeable."""
    uses = instance.artifact.report.variable_uses
    if uses is None:
        return []
    with_variables = {use.kernel for use in uses}
    return [kernel for kernel in image.kernels.values() if kernel.name not in with_variables]
