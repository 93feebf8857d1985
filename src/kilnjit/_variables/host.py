"""Keeps one copy of each variable in the host code of a library, and refuses a function that would use a second."""

from __future__ import annotations

import collections
from typing import NamedTuple

from kilnjit._cpp.host_image import LIBRARYS_VARIABLE, VARIABLE, Definition, HostImage
from kilnjit._cpp.host_references import Node
from kilnjit._model.artifact import EntryPoint
from kilnjit._system import elf
from kilnjit._variables import conflicts, constructors, repointing
from kilnjit._variables.conflicts import User
from kilnjit._variables.host_homes import Home, Homes, addresses_of
from kilnjit._variables.instance import Instance
from kilnjit._variables.repointing import CannotRepoint

_THREAD_LOCAL = "it is thread-local, and one of them has other thread-local variables"
_CONFIGURED = "each has its own copy of the kernel {}, whose attributes the variable may keep track of"
_CONSTRUCTED = "a template's variable has a constructor, which cannot be run without that of {}"


class _Launcher(NamedTuple):
    """A function that uses both a variable and a kernel."""

    user: User
    kernel_holder: Instance
    sets_attributes: bool


class _Loaded:
    """Where an instance has each of its variables and kernels."""

    def __init__(self, image: HostImage, instance: Instance) -> None:
        self.image = image
        nodes = [*(variable.node for variable in image.variables), *image.kernels]
        self.holders: dict[Node, Instance] = dict.fromkeys(nodes, instance)
        self.why_apart = ""
        self.used_at_load: set[Node] = set()  # Constructors that only this binary has may have changed these.


class HostVariables:
    def __init__(self) -> None:
        self._loaded: dict[Instance, _Loaded] = {}
        self._homes = Homes()
        self._thread_homes: list[Instance] = []
        self._users: dict[str, dict[tuple[User, Instance], None]] = collections.defaultdict(dict)
        self._launchers: dict[tuple[str, str], set[_Launcher]] = collections.defaultdict(set)  # By variable and kernel.

    def add(self, instance: Instance, image: HostImage) -> None:
        """Take a binary that has just been loaded, and let it use the variables that others already have."""
        loaded = self._loaded[instance] = _Loaded(image, instance)
        thread_home = self._thread_home_for(instance, image)
        try:
            homes = self._homes.choose(instance, image, bool(thread_home) or not _thread_layout(image))
            own_constructors = _own_constructors(instance, loaded, homes)
            repointing.repoint(image, instance.library.base, addresses_of(homes))
        except CannotRepoint as problem:
            loaded.why_apart = str(problem)
            homes = {}
            thread_home = None
        for node, home in homes.items():
            loaded.holders[node] = home.instance
            instance.is_altered = home.instance.is_altered = True
        if thread_home:
            self._join_thread_locals(instance, thread_home)
        elif _thread_layout(image):
            self._thread_homes.append(instance)
        self._homes.add(instance, image, bool(loaded.why_apart))
        if instance.is_unconstructed and loaded.why_apart:
            constructors.run_all(image, instance.library.base)
        elif instance.is_unconstructed:
            constructors.run(instance.library.base, own_constructors)

    def use(self, instance: Instance, entry: EntryPoint) -> None:
        """Note a function's first call. Raise LoadError if it would use another copy than an earlier function."""
        loaded = self._loaded[instance]
        reached = loaded.image.reached_by(entry) | loaded.used_at_load
        function = conflicts.function_of(entry.name)
        used = [variable for variable in loaded.image.variables if variable.node in reached]
        users = [(variable, User(function, instance.meaning, variable.unit)) for variable in used]
        for variable, user in users:
            for other, holder in self._users[variable.name]:
                if holder is not loaded.holders[variable.node] and user.may_mean_the_same(other):
                    why = loaded.why_apart or self._loaded[holder].why_apart
                    raise conflicts.refusal(variable.name, user, other, why or _THREAD_LOCAL)
        for node in reached & loaded.image.kernels.keys():
            for variable, user in users:
                launcher = _Launcher(user, loaded.holders[node], "cudaFuncSetAttribute" in reached)
                self._note_launcher(variable.name, loaded.image.kernels[node].name, launcher)
        for variable, user in users:
            self._users[variable.name][user, loaded.holders[variable.node]] = None

    def _note_launcher(self, variable: str, kernel: str, new: _Launcher) -> None:
        """Refuse to share a variable that may say "this kernel is set up", unless the kernel is shared too."""
        for old in self._launchers[variable, kernel]:
            is_other_kernel = old.kernel_holder is not new.kernel_holder and old.user.meaning == new.user.meaning
            if is_other_kernel and (old.sets_attributes or new.sets_attributes):
                raise conflicts.refusal(variable, new.user, old.user, _CONFIGURED.format(kernel))
        self._launchers[variable, kernel].add(new)

    def _thread_home_for(self, instance: Instance, image: HostImage) -> Instance | None:
        """Thread-local variables are addressed as one block, so a binary shares all of them or none."""
        layout = _thread_layout(image)
        if not (layout and image.is_shareable and repointing.thread_module(image, instance.library.base)):
            return None
        for home in self._thread_homes:
            other = self._loaded[home].image
            is_alike = home.meaning == instance.meaning and layout <= _thread_layout(other)
            if is_alike and repointing.thread_module(other, home.library.base):
                return home
        return None

    def _join_thread_locals(self, instance: Instance, home: Instance) -> None:
        loaded = self._loaded[instance]
        module = repointing.thread_module(self._loaded[home].image, home.library.base)
        assert module is not None
        repointing.repoint_thread_locals(loaded.image, instance.library.base, module)
        loaded.holders |= {item.node: home for item in loaded.image.variables if item.is_thread_local}
        instance.is_altered = home.is_altered = True


def _own_constructors(instance: Instance, loaded: _Loaded, homes: dict[int, Home]) -> list[int]:
    """Return the constructors of the variables that no earlier binary has, such as a template's. Those must still run.

    g++ puts all of a source's constructors into one function. Only a variable with a guard survives a second run.
    """
    image = loaded.image
    if not instance.is_unconstructed:
        if homes and (image.constructors or image.destructors):
            raise CannotRepoint("its constructors could not be held back")
        return []
    new = {item.node for item in image.definitions if _may_need_constructor(image, item) and item.node not in homes}
    functions = [function for function in image.constructors.values() if new & image.reached_from([function])]
    reached = loaded.used_at_load = image.reached_from(functions)
    for variable in image.variables:
        home = homes.get(int(variable.node)) if isinstance(variable.node, int) else None
        is_constructed_twice = home and variable.node in reached and home.definition.node in home.image.at_load
        if is_constructed_twice and not image.has_guard(variable):
            raise CannotRepoint(_CONSTRUCTED.format(variable.name))
    return functions


def _may_need_constructor(image: HostImage, definition: Definition) -> bool:
    """A function's static variable and a thread-local one are initialised at their first use."""
    is_variable = definition.kind in (VARIABLE, LIBRARYS_VARIABLE) and not definition.is_thread_local
    return is_variable and not image.name_of(definition.node).startswith(("_ZZ", "_ZGVZ"))


def _thread_layout(image: HostImage) -> set[tuple[str, int, int]]:
    defined = [symbol for symbol in image.elf.symbols if symbol.type == elf.THREAD_LOCAL and symbol.section]
    return {(symbol.name, symbol.value, symbol.size) for symbol in defined}
