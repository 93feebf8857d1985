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


class HostVariables:
    def __init__(self) -> None:
        self._loaded: dict[Instance, _Loaded] = {}
        self._homes: dict[tuple[object, str], list[_Home]] = collections.defaultdict(list)  # By meaning and name.
        self._kernel_homes: dict[tuple[object, ...], tuple[Instance, int]] = {}
        self._thread_homes: list[Instance] = []
        self._users: dict[str, dict[tuple[User, Instance], None]] = collections.defaultdict(dict)
        self._launchers: dict[tuple[str, str], set[_Launcher]] = collections.defaultdict(set)  # By variable and kernel.

    def add(self, instance: Instance, image: HostImage) -> None:
        """Take a binary that has just been loaded, and let it use the variables that others already have."""
        loaded = self._loaded[instance] = _Loaded(image, instance)
        try:
            self._repoint(instance, loaded)
        except CannotRepoint as problem:
            loaded.why_apart = str(problem)
        for node, key in _kernel_keys(instance, image).items():
            self._kernel_homes.setdefault(key, (instance, node))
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
        for node in reached & loaded.image.kernels.keys():
            for variable, user in users:
                launcher = _Launcher(user, loaded.holders[node], "cudaFuncSetAttribute" in reached)
                self._note_launcher(variable.name, loaded.image.kernels[node], launcher)
        for variable, user in users:
            self._users[variable.name][user, loaded.holders[variable.node]] = None

    def _note_launcher(self, variable: str, kernel: str, new: _Launcher) -> None:
        """Refuse to share a variable that may say "this kernel is set up", unless the kernel is shared too."""
        for old in self._launchers[variable, kernel]:
            is_other_kernel = old.kernel_holder is not new.kernel_holder and old.user.meaning == new.user.meaning
            if is_other_kernel and (old.sets_attributes or new.sets_attributes):
                raise conflicts.refusal(variable, new.user, old.user, _CONFIGURED.format(kernel))
        self._launchers[variable, kernel].add(new)

    def _repoint(self, instance: Instance, loaded: _Loaded) -> None:
        """Share all the variables that other binaries have too, or none, since one may point to another."""
        homes: dict[int, tuple[Instance, int]] = {}
        for variable in loaded.image.variables:
            if isinstance(variable.node, int) and (home := self._home_of(instance, variable)):
                homes[variable.node] = home.instance, int(home.variable.node)
        if homes and not loaded.image.is_described:
            raise CannotRepoint(_NO_RELOCATIONS)
        for node, key in _kernel_keys(instance, loaded.image).items():
            if key in self._kernel_homes:
                homes[node] = self._kernel_homes[key]
        addresses = {node: holder.library.base + offset for node, (holder, offset) in homes.items()}
        if addresses:
            repointing.repoint(loaded.image, instance.library.base, addresses)
        for node, (holder, _) in homes.items():
            loaded.holders[node] = holder
            instance.is_altered = holder.is_altered = True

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


def _kernel_keys(instance: Instance, image: HostImage) -> dict[int, tuple[object, ...]]:
    """Return what identifies each kernel that another binary could launch in its place, by its stand-in's offset.

    Such a kernel uses no device variable, since those of each binary are its own.
    """
    uses = instance.artifact.report.variable_uses
    if uses is None or not image.is_described:
        return {}
    with_variables = {use.kernel for use in uses}
    recipe = instance.recipe
    build = (instance.meaning, recipe.features, recipe.target, recipe.compiler)
    counts = collections.Counter(image.kernels.values())
    names = {node: image.kernels[node] for node in image.unit_of_kernel}
    return {
        node: (*build, name, image.unit_of_kernel[node])
        for node, name in names.items()
        if name not in with_variables and counts[name] == 1
    }


def _thread_layout(image: HostImage) -> set[tuple[str, int, int]]:
    defined = [symbol for symbol in image.elf.symbols if symbol.type == elf.THREAD_LOCAL and symbol.section]
    return {(symbol.name, symbol.value, symbol.size) for symbol in defined}
