"""Makes a library's host binaries share one copy of each variable. Rejects a function that would use a second copy."""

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

_THREAD_LOCAL = "it is thread-local, and the binaries' sets of thread-local variables differ"
_CONFIGURED = "each binary has its own copy of the kernel {}, and the variable may record that its attributes are set"
_CONSTRUCTED = "a template's variable has a constructor, which cannot be run without that of {}"


class _KernelUser(NamedTuple):
    """A function that uses both a variable and a kernel."""

    user: User
    kernel_holder: Instance
    sets_attributes: bool


class _HostBinary:
    """A loaded host binary. `holders` maps each variable and kernel to the instance whose copy this binary uses."""

    def __init__(self, image: HostImage, instance: Instance) -> None:
        self.image = image
        nodes = [*(variable.node for variable in image.variables), *image.kernels]
        self.holders: dict[Node, Instance] = dict.fromkeys(nodes, instance)
        self.why_unshared = ""  # Why the binary keeps its own variables, if patching it to share them failed.
        self.used_at_load: set[Node] = set()  # The symbols that this binary's static constructors may have used.


class HostVariables:
    def __init__(self) -> None:
        self._loaded: dict[Instance, _HostBinary] = {}
        self._homes = Homes()
        self._tls_holders: list[Instance] = []  # The instances that hold thread-local storage (TLS).
        self._users: dict[str, dict[tuple[User, Instance], None]] = collections.defaultdict(dict)
        # Keyed by (variable name, kernel name).
        self._kernel_users: dict[tuple[str, str], set[_KernelUser]] = collections.defaultdict(set)

    def add(self, instance: Instance, image: HostImage) -> None:
        """Patch a newly loaded binary to use the variables of earlier binaries, and construct its new variables."""
        loaded = self._loaded[instance] = _HostBinary(image, instance)
        tls_holder = self._tls_holder_for(instance, image)
        try:
            homes = self._homes.choose(instance, image, bool(tls_holder) or not _thread_layout(image))
            own_constructors = _own_constructors(instance, loaded, homes)
            repointing.repoint(image, instance.library.base, addresses_of(homes))
        except CannotRepoint as problem:
            loaded.why_unshared = str(problem)
            homes = {}
            tls_holder = None
        for node, home in homes.items():
            loaded.holders[node] = home.instance
            instance.is_altered = home.instance.is_altered = True
        if tls_holder:
            self._join_thread_locals(instance, tls_holder)
        elif _thread_layout(image):
            self._tls_holders.append(instance)
        self._homes.add(instance, image, bool(loaded.why_unshared))
        if instance.is_unconstructed and loaded.why_unshared:
            constructors.run_all(image, instance.library.base)
        elif instance.is_unconstructed:
            constructors.run(instance.library.base, own_constructors)

    def use(self, instance: Instance, entry: EntryPoint) -> None:
        """Record a function's first call. Raise LoadError if an earlier function used another copy of a variable."""
        loaded = self._loaded[instance]
        reached = loaded.image.reached_by(entry) | loaded.used_at_load
        function = conflicts.function_of(entry.name)
        used = [variable for variable in loaded.image.variables if variable.node in reached]
        users = [(variable, User(function, instance.meaning, variable.unit)) for variable in used]
        for variable, user in users:
            for other, holder in self._users[variable.name]:
                if holder is not loaded.holders[variable.node] and user.expects_to_share(other):
                    why = loaded.why_unshared or self._loaded[holder].why_unshared
                    raise conflicts.refusal(variable.name, user, other, why or _THREAD_LOCAL)
        for node in reached & loaded.image.kernels.keys():
            for variable, user in users:
                kernel_user = _KernelUser(user, loaded.holders[node], "cudaFuncSetAttribute" in reached)
                self._note_kernel_user(variable.name, loaded.image.kernels[node].name, kernel_user)
        for variable, user in users:
            self._users[variable.name][user, loaded.holders[variable.node]] = None

    def _note_kernel_user(self, variable: str, kernel: str, new: _KernelUser) -> None:
        """Raise if two functions share a variable, but call cudaFuncSetAttribute on different copies of a kernel.

        The variable may be an "already configured" flag, and the second copy would then never be configured.
        """
        for old in self._kernel_users[variable, kernel]:
            is_other_kernel = old.kernel_holder is not new.kernel_holder and old.user.meaning == new.user.meaning
            if is_other_kernel and (old.sets_attributes or new.sets_attributes):
                raise conflicts.refusal(variable, new.user, old.user, _CONFIGURED.format(kernel))
        self._kernel_users[variable, kernel].add(new)

    def _tls_holder_for(self, instance: Instance, image: HostImage) -> Instance | None:
        """Find a loaded binary whose thread-locals `instance` can use. They form one block, so share all or none."""
        layout = _thread_layout(image)
        if not (layout and image.is_shareable and repointing.thread_module(image, instance.library.base)):
            return None
        for holder in self._tls_holders:
            other = self._loaded[holder].image
            is_alike = holder.meaning == instance.meaning and layout <= _thread_layout(other)
            if is_alike and repointing.thread_module(other, holder.library.base):
                return holder
        return None

    def _join_thread_locals(self, instance: Instance, holder: Instance) -> None:
        loaded = self._loaded[instance]
        module = repointing.thread_module(self._loaded[holder].image, holder.library.base)
        assert module is not None
        repointing.repoint_thread_locals(loaded.image, instance.library.base, module)
        loaded.holders |= {item.node: holder for item in loaded.image.variables if item.is_thread_local}
        instance.is_altered = holder.is_altered = True


def _own_constructors(instance: Instance, loaded: _HostBinary, homes: dict[int, Home]) -> list[int]:
    """Return the constructors that must still run: those of variables that no earlier binary defines.

    g++ merges all of a source's constructors into one function, so running that function also constructs the shared
    variables again. Raise CannotRepoint unless each shared variable has a C++ guard variable, which prevents that.
    """
    image = loaded.image
    if not instance.is_unconstructed:
        if homes and (image.constructors or image.destructors):
            raise CannotRepoint("one binary's static constructors could not be kept from running at load")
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
    """Function-local statics and thread-locals need no static constructor: they are initialised at first use."""
    is_variable = definition.kind in (VARIABLE, LIBRARYS_VARIABLE) and not definition.is_thread_local
    return is_variable and not image.name_of(definition.node).startswith(("_ZZ", "_ZGVZ"))


def _thread_layout(image: HostImage) -> set[tuple[str, int, int]]:
    defined = [symbol for symbol in image.elf.symbols if symbol.type == elf.THREAD_LOCAL and symbol.section]
    return {(symbol.name, symbol.value, symbol.size) for symbol in defined}
