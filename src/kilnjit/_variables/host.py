"""Keeps one copy of each variable in the host code of a library. The first binary that has a variable holds it."""

from __future__ import annotations

import collections
from typing import NamedTuple

from kilnjit._recipe.artifact import EntryPoint
from kilnjit._system import elf
from kilnjit._variables import conflicts, repointing
from kilnjit._variables.conflicts import User
from kilnjit._variables.host_image import HostImage, HostVariable, Node
from kilnjit._variables.instance import Instance
from kilnjit._variables.repointing import CannotRepoint

_NO_RELOCATIONS = "one of them lacks the information for that. If it is from an older bundle, make the bundle again"
_THREAD_LOCAL = "it is thread-local, and one of them has other thread-local variables"
_CONFIGURED = "each has its own copy of the kernel {}, whose attributes the variable may keep track of"


class _Home(NamedTuple):
    instance: Instance
    variable: HostVariable


class _Loaded:
    """Where an instance has each of its variables."""

    def __init__(self, image: HostImage, instance: Instance) -> None:
        self.image = image
        self.holders: dict[Node, Instance] = {variable.node: instance for variable in image.variables}
        self.why_apart = ""


class HostVariables:
    def __init__(self) -> None:
        self._loaded: dict[Instance, _Loaded] = {}
        self._homes: dict[tuple[object, str], list[_Home]] = collections.defaultdict(list)  # By meaning and name.
        self._thread_homes: list[Instance] = []
        self._users: dict[str, dict[tuple[User, Instance], None]] = collections.defaultdict(dict)
        # For a variable and a kernel that one function uses, these are its user, and whether it sets attributes.
        self._launchers: dict[tuple[str, str], dict[Instance, tuple[User, bool]]] = collections.defaultdict(dict)

    def add(self, instance: Instance, image: HostImage) -> None:
        """Take a binary that has just been loaded, and let it use the variables that others already have."""
        loaded = self._loaded[instance] = _Loaded(image, instance)
        try:
            self._repoint(instance, loaded)
        except CannotRepoint as problem:
            loaded.why_apart = str(problem)
        for variable in image.variables:
            homes = self._homes[instance.meaning, variable.name]
            if not any(home.variable.unit == variable.unit for home in homes):
                homes.append(_Home(instance, variable))
        if any(variable.is_thread_local for variable in image.variables):
            self._join_thread_locals(instance, loaded)

    def use(self, instance: Instance, entry: EntryPoint) -> None:
        """Note a function's first call. Raise LoadError if it would use another copy than an earlier function."""
        loaded = self._loaded[instance]
        reached = loaded.image.may_be_reached_through(loaded.image.reached_by(entry))
        function = conflicts.function_of(entry.name)
        used = [variable for variable in loaded.image.variables if variable.node in reached]
        users = [(variable, User(function, instance.meaning, variable.unit)) for variable in used]
        for variable, user in users:
            for other, holder in self._users[variable.name]:
                if holder is not loaded.holders[variable.node] and user.may_mean_the_same(other):
                    why = loaded.why_apart or self._loaded[holder].why_apart
                    raise conflicts.refusal(variable.name, user, other, why or _THREAD_LOCAL)
        kernels = [name for node, name in loaded.image.kernels.items() if node in reached]
        launches = [((variable.name, kernel), user) for variable, user in users for kernel in kernels]
        self._note_launches(instance, launches, sets_attributes="cudaFuncSetAttribute" in reached)
        for variable, user in users:
            self._users[variable.name][user, loaded.holders[variable.node]] = None

    def _note_launches(
        self, instance: Instance, launches: list[tuple[tuple[str, str], User]], sets_attributes: bool
    ) -> None:
        """Refuse to share a variable that may say "this kernel is set up", since each binary has its own kernel."""
        for key, user in launches:
            variable, kernel = key
            for other_instance, (other, other_sets) in self._launchers[key].items():
                is_shared = other_instance is not instance and other.meaning == user.meaning
                if is_shared and (sets_attributes or other_sets):
                    raise conflicts.refusal(variable, user, other, _CONFIGURED.format(kernel))
        for key, user in launches:
            _, has_set = self._launchers[key].get(instance, (user, False))
            self._launchers[key][instance] = user, has_set or sets_attributes

    def _repoint(self, instance: Instance, loaded: _Loaded) -> None:
        """Share all the variables that other binaries have too, or none, since one may point to another."""
        homes = {}
        for variable in loaded.image.variables:
            if isinstance(variable.node, int) and (home := self._home_of(instance, variable)):
                homes[variable.node] = home
        if not homes:
            return
        if not loaded.image.is_described:
            raise CannotRepoint(_NO_RELOCATIONS)
        addresses = {node: home.instance.library.base + int(home.variable.node) for node, home in homes.items()}
        repointing.repoint(loaded.image, instance.library.base, addresses)
        for node, home in homes.items():
            loaded.holders[node] = home.instance
            instance.is_altered = home.instance.is_altered = True

    def _home_of(self, instance: Instance, variable: HostVariable) -> _Home | None:
        for home in self._homes.get((instance.meaning, variable.name), ()):
            other = home.variable
            if other.unit and variable.unit and other.unit != variable.unit:
                continue
            if not self._loaded[home.instance].image.is_described:
                raise CannotRepoint(_NO_RELOCATIONS)
            is_same = (other.unit, other.size) == (variable.unit, variable.size) and not other.is_thread_local
            if not (is_same and other.is_certain and variable.is_certain):
                raise CannotRepoint(f"{variable.name} cannot be told from others of its name, as in a static library")
            return home
        return None

    def _join_thread_locals(self, instance: Instance, loaded: _Loaded) -> None:
        """Thread-local variables are addressed as one block, so a binary shares all of them or none."""
        base = instance.library.base
        layout = _thread_layout(loaded.image)
        can_join = not loaded.why_apart and repointing.thread_module(loaded.image, base)
        for home in self._thread_homes if can_join else ():
            image = self._loaded[home].image
            module = repointing.thread_module(image, home.library.base)
            if module and home.meaning == instance.meaning and layout <= _thread_layout(image):
                repointing.repoint_thread_locals(loaded.image, base, module)
                loaded.holders |= {item.node: home for item in loaded.image.variables if item.is_thread_local}
                instance.is_altered = home.is_altered = True
                return
        self._thread_homes.append(instance)


def _thread_layout(image: HostImage) -> set[tuple[str, int, int]]:
    defined = [symbol for symbol in image.elf.symbols if symbol.type == elf.THREAD_LOCAL and symbol.section]
    return {(symbol.name, symbol.value, symbol.size) for symbol in defined}
