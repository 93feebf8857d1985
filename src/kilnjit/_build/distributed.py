"""Builds on other machines, through any Executor. A job carries the user's files, so workers need no shared disk."""

from __future__ import annotations

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from kilnjit._bindings import include_scan
from kilnjit._build import lookup
from kilnjit._build.batch import build_by_halves
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache import ledger
from kilnjit._cache.layout import SOURCES, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._cache.store import Store
from kilnjit._recipe import relocation
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state, log, parallel, processes, scratch
from kilnjit._system import settings as environment
from kilnjit._system.hashing import digest, digest_of
from kilnjit._system.paths import resolve, write_tree
from kilnjit._system.settings import Settings
from kilnjit.errors import Error, ToolchainError

ATTEMPTS = 3
MAX_TREE_BYTES = 1 << 30

Files = Mapping[str, bytes]


class Order(NamedTuple):
    recipes: tuple[Recipe, ...]  # Variants of one source. Their folders are relative to the tree.
    tree: str
    identity: dict[str, str]
    timeout: float


class Delivery(NamedTuple):
    """What a worker answers. With none of these, it lacks the tree."""

    refusal: str = ""
    # For each recipe: the `compiler` that built it, that toolchain's identity and the artifact; or None if it failed.
    built: tuple[tuple[str, dict[str, str], Artifact] | None, ...] | None = None


class _Tree:
    """The files that some recipes may read."""

    def __init__(self, recipe: Recipe, settings: Settings, executor: Executor) -> None:
        paths = {*include_scan.headers(recipe, settings), *include_scan.libraries(recipe), *recipe.files}
        paths = {path for path in paths if path.partition("/")[0] in recipe.links}
        places = relocation.relative_layout(
            recipe, [*paths, *(source.path for source in recipe.sources if source.is_file)]
        )
        real = {path: resolve(path, recipe.links) for path in paths}
        self.fits = sum(map(os.path.getsize, filter(os.path.isfile, real.values()))) <= MAX_TREE_BYTES
        files = {places.files[path]: include_scan.content(real[path]) for path in paths if self.fits}
        files |= {places.files[source.path]: source.text for source in recipe.sources if source.is_file}
        self.roots = places.roots
        self.name = digest_of([places.roots, {path: digest(data) for path, data in files.items()}])
        self.files, self._executor = files, executor
        self._lock, self._handle = threading.Lock(), None
        self._sent = False

    def send_once(self, submit: Callable[[object], Any]) -> None:
        with self._lock:
            if not self._sent:
                submit(self.handle())
                self._sent = True

    def handle(self) -> Any:
        """A cluster's executor stores it once, and hands its workers a reference."""
        if self._handle is None:
            self._handle = getattr(self._executor, "share", lambda files: files)(self.files)
        return self._handle


class Dispatcher:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._lock = executor, threading.Lock()
        self._trees: dict[Recipe, _Tree] = {}
        self._by_name: dict[str, _Tree] = {}

    def build(self, recipes: Sequence[Recipe], settings: Settings) -> list[Recipe]:
        """Have a worker build these variants, and store them here. Returns those that it did; the rest stay local."""
        store, first = Store(settings), recipes[0]
        with self._lock:
            if (shape := first._replace(entries=(), target=())) not in self._trees:
                tree = _Tree(first, settings, self._executor)
                self._trees[shape] = self._by_name.setdefault(tree.name, tree)
        tree = self._trees[shape]
        if first.has_line_info or not tree.fits:  # Line information must lead to this machine's files.
            return []
        keyed = lookup.key_as_built(first, store)
        moved = tuple(recipe._replace(roots=tree.roots, compiler=keyed.recipe.compiler) for recipe in recipes)
        order, problem = Order(moved, tree.name, keyed.toolchain.identity, settings.timeout), ""
        for _ in range(ATTEMPTS):
            try:
                delivery = self._ask(order, tree)
            except Error:
                raise
            except Exception as error:  # Each kind of executor has its own for a lost worker.
                log.info(problem := f"a worker was lost while building {first.label}: {error!r}")
                continue
            try:
                if delivery.built is None:
                    raise ToolchainError(delivery.refusal)
                pairs = zip(recipes, delivery.built, strict=True)
                return [recipe for recipe, built in pairs if built and _accept(recipe, store, *built)]
            except ToolchainError as error:  # Another worker may do.
                problem, refusal = "", error
        if not problem:
            raise ToolchainError(f"a worker was refused for {first.label}: {refusal}.")
        log.warn_once("lost worker", f"{problem}. After {ATTEMPTS} tries, such builds are made here.")
        return []

    def _ask(self, order: Order, tree: _Tree) -> Delivery:
        def result(function: Callable[..., Any], *arguments: object) -> Any:
            future = self._executor.submit(function, *arguments)
            end = time.monotonic() + order.timeout * (len(order.recipes) + 1)
            try:
                while not concurrent.futures.wait([future], processes.POLL_SECONDS).done:
                    parallel.check_cancelled()
                    if time.monotonic() > end:
                        raise TimeoutError("it did not answer in time")
            finally:
                future.cancel()
            return future.result()

        tree.send_once(lambda files: result(install, tree.name, files))
        delivery: Delivery = result(work, order)
        # That job went to another machine than the tree did.
        return result(work, order, tree.handle()) if delivery == Delivery() else delivery


def _accept(recipe: Recipe, store: Store, compiler: str, identity: dict[str, str], artifact: Artifact) -> bool:
    """It is stored only if it is what this machine would have built."""
    keyed = lookup.key_as_built(recipe._replace(compiler=compiler), store)
    if identity != keyed.toolchain.identity:
        raise ToolchainError(_other_compiler(keyed.toolchain.identity, identity))
    if isinstance(changed := lookup.import_artifact(recipe, keyed, artifact, store, "a worker built it"), Artifact):
        lookup.upload(keyed.key, artifact, store.settings)
        return True
    is_system_file = file_state.is_content(artifact.inputs[changed]) and not relocation.is_user_file(
        changed, recipe, store.settings.header_path
    )
    if is_system_file:
        raise ToolchainError(f"its {resolve(changed, keyed.key.links)} is not the same as this machine's")
    log.info(f"a worker had another {changed}, so {recipe.label} is built here")
    return False


def _other_compiler(here: Mapping[str, str], there: Mapping[str, str]) -> str:
    names = [name for name in {**here, **there} if here.get(name) != there.get(name)]
    return "; ".join(f"its {name} is {there.get(name, 'unset')}, not {here.get(name, 'unset')}" for name in names)


# What follows runs on the worker.


def _folder(name: str, settings: Settings) -> str:
    return f"{Roots(settings).written() or settings.temp_folders[0]}/{SOURCES}/tree-{name}"


def install(name: str, files: Files) -> None:
    folder = _folder(name, environment.read())
    root = os.path.dirname(os.path.dirname(folder))
    if not os.path.isdir(folder):
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        draft = scratch.create([f"{root}/{STAGING}", root], 0o777)
        try:
            write_tree(draft, files)
            os.rename(draft, folder)
            ledger.add(root, sum(map(len, files.values())), len(files))
        except OSError:
            if not os.path.isdir(folder):  # Else another process was quicker.
                raise
        finally:
            scratch.remove(draft)


def work(order: Order, files: Files | None = None) -> Delivery:
    settings = environment.read()._replace(timeout=order.timeout)
    if files is not None:
        install(order.tree, files)
    if not os.path.isdir(folder := _folder(order.tree, settings)):
        return Delivery()
    os.utime(folder)
    store = Store(settings)
    try:
        roots = tuple(os.path.normpath(f"{folder}/{root}") for root in order.recipes[0].roots)
        for root in roots:  # A path with `..` in it needs them, even if they have no file.
            os.makedirs(root, exist_ok=True)
        recipes = [relocation.with_local_torch(recipe._replace(roots=roots)) for recipe in order.recipes]
        theirs = order.identity | {"framework": order.recipes[0].facts()["framework"]}
        own = lookup.key_recipe(recipes[0], store).toolchain.identity | {"framework": recipes[0].facts()["framework"]}
    except ToolchainError as error:
        return Delivery(f"on {os.uname().nodename}, {str(error).rstrip('.')}")
    if own != theirs:
        return Delivery(f"on {os.uname().nodename}, {_other_compiler(theirs, own)}")

    def deliver(recipe: Recipe) -> tuple[str, dict[str, str], Artifact] | None:
        try:
            artifact = obtain_unconditionally(recipe, settings)
        except Error:  # It is built again where it was asked for, so that the error has the user's own paths.
            return None
        if artifact.why_uncacheable:
            return None
        keyed = lookup.key_as_built(recipe, store)
        return keyed.recipe.compiler, keyed.toolchain.identity, artifact._replace(ptx=store.read_ptx(artifact) or None)

    build_by_halves(recipes, settings)
    return Delivery(built=tuple(map(deliver, recipes)))
