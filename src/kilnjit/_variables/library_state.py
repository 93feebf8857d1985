"""Loads a library's binaries, and tracks each function's first call, so that the binaries can share their variables.

host.py and device.py implement the sharing, and are imported only when needed. The package's docstring defines terms.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kilnjit import _toolchains
from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._system import threads
from kilnjit._variables import pool
from kilnjit._variables.instance import Instance, has_variables

if TYPE_CHECKING:
    from kilnjit._variables.sharing import Sharing


class LibraryState:
    def __init__(self, has_one_source: bool) -> None:
        self.lock = threads.Lock()
        self.with_variables: list[Instance] = []  # In the order in which they were loaded.
        self._has_one_source = has_one_source
        self._by_content: dict[tuple[object, bytes], Instance] = {}
        self._constructed: set[object] = set()  # The sets of build options for which static constructors have run.
        self._sharing: Sharing | None = None
        self._mirrors: dict[tuple[Instance, str], Mirror] = {}
        self._written_count = 0

    @property
    def sharing(self) -> Sharing:
        if self._sharing is None:
            from kilnjit._variables.sharing import Sharing

            self._sharing = Sharing(self.with_variables, self._has_one_source)
        return self._sharing

    def load(self, recipe: Recipe, artifact: Artifact, meaning: object) -> Instance:
        """Return the library's instance of a binary. `meaning` is the build options that affect parsing."""
        with self.lock.held():
            key = (meaning, artifact.binary)
            if key not in self._by_content:
                instance = self._take(recipe, artifact, meaning)
                instance.meaning = meaning
                if has_variables(artifact):
                    self._add(instance)
                self._by_content[key] = instance
            return self._by_content[key]

    def _take(self, recipe: Recipe, artifact: Artifact, meaning: object) -> Instance:
        """Get an instance from the pool. Disable its static constructors if an earlier binary has run the same ones."""
        is_later = not recipe.is_device_code and has_variables(artifact) and meaning in self._constructed
        edited = None
        if is_later:
            from kilnjit._variables import constructors

            edited = constructors.disabled(recipe, artifact)
        instance = pool.take(recipe, artifact._replace(binary=edited or artifact.binary), self, self.with_variables)
        instance.artifact = artifact
        instance.is_unconstructed = edited is not None
        instance.is_altered = instance.is_unconstructed
        if instance.is_host_code and has_variables(artifact):
            self._constructed.add(meaning)
        return instance

    def _add(self, instance: Instance) -> None:
        if self.with_variables or self._sharing:
            self.sharing.add(instance)
        self.with_variables.append(instance)
        if len(self.with_variables) == 2:
            self._wake_mirrors()

    def use_function(self, instance: Instance, entry: EntryPoint) -> Mirror | None:
        """Prepare a host function's first call. Raise LoadError if a variable that it uses cannot be shared."""
        if not has_variables(instance.artifact):
            return None
        with self.lock.held():
            has_several = len(self.with_variables) > 1
            if self._sharing:
                self._sharing.use(instance, entry, is_mirrored=has_several)
            instance.used[entry.symbol] = entry
            if not _toolchains.get(instance.recipe.backend).has_kernels:
                return None
            return self._mirrors.setdefault((instance, entry.symbol), Mirror(self, instance, entry, has_several))

    def load_kernel(self, instance: Instance, entry: EntryPoint, device: int, context: int) -> object:
        if has_variables(instance.artifact):
            with self.lock.held():
                self.sharing.device.use_kernel(instance, entry, device, context)
                self.recheck_mirrors()
        return instance.kernels.kernel(entry.symbol, device, context)

    @contextlib.contextmanager
    def accessing(
        self, instance: Instance, kernel: str, variable: str, access: int, device: int, context: int
    ) -> Iterator[None]:
        with self.lock.held(), self.sharing.device.accessing(instance, kernel, variable, access, device, context):
            self.recheck_mirrors()
            yield

    def recheck_mirrors(self) -> None:
        """If the set of written device variables has grown, make each Mirror check again whether it is needed."""
        if len(self.sharing.device.written) != self._written_count:
            self._written_count = len(self.sharing.device.written)
            self._wake_mirrors()

    def _wake_mirrors(self) -> None:
        for mirror in self._mirrors.values():
            mirror.is_needed = len(self.with_variables) > 1


class Mirror:
    """Synchronises the copies of device variables before and after each call of one host function.

    The C++ call core wraps a call in `around` if `is_needed` is set, or if a CUDA graph is being captured.
    """

    def __init__(self, state: LibraryState, instance: Instance, entry: EntryPoint, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._state = state
        self._instance = instance
        self._entry = entry

    def note_direct_calls(self) -> None:
        """Record that other code, such as XLA, will call the function without going through kilnjit."""
        with self.around(is_direct=True):
            pass

    @contextlib.contextmanager
    def around(self, is_direct: bool) -> Iterator[None]:
        """Wrap one call. `is_direct` means that a CUDA graph or XLA will repeat the work, bypassing kilnjit."""
        state = self._state
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.lock.held())
            device = state.sharing.device
            uses = state.sharing.uses_of_function(self._instance, self._entry)
            uses = [use._replace(is_direct=is_direct) for use in uses]
            if uses:
                device.use_function(uses)
                state.recheck_mirrors()
            if device.written.isdisjoint(use.variable for use in uses):
                self.is_needed = False
                stack.close()
            else:
                stack.enter_context(device.mirroring(uses))
            yield
