"""Builds on other machines, through any Executor.

The user's files are packed into a *tree* and sent to the workers, so the machines need no shared disk.
"""

from __future__ import annotations

import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from kilnjit._build import lookup
from kilnjit._build.batch import build_by_halves
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache import ledger
from kilnjit._cache.folders import SOURCES, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._cache.store import Store
from kilnjit._cpp import include_scan
from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, log, parallel, processes, scratch
from kilnjit._system.hashing import digest, digest_of
from kilnjit._system.paths import resolve, write_tree
from kilnjit._system.settings import Settings
from kilnjit._system.settings import read as read_settings
from kilnjit.errors import Error, ToolchainError

ATTEMPTS = 3
MAX_TREE_BYTES = 1 << 30

Files = Mapping[str, bytes]


class RemoteJob(NamedTuple):
    recipes: tuple[Recipe, ...]  # Template variants of one source. Their folder paths are relative to the tree.
    tree_name: str
    identity: dict[str, str]  # The worker's toolchain must have this identity.
    timeout: float


class RemoteResult(NamedTuple):
    """An artifact that a worker built. `compiler` and `identity` say which toolchain the worker used."""

    compiler: str
    identity: dict[str, str]
    artifact: Artifact


class Reply(NamedTuple):
    """A worker's reply. If neither field is set, the worker has not received the tree of files."""

    refusal: str = ""  # Why the worker's toolchain is unsuitable.
    built: tuple[RemoteResult | None, ...] | None = None  # One item per recipe; None for a failed build.


class _Tree:
    """The user's files that a build may read, keyed by their paths relative to a common folder."""

    def __init__(self, recipe: Recipe, settings: Settings, executor: Executor) -> None:
        inputs = {*include_scan.headers(recipe, settings), *include_scan.libraries(recipe), *recipe.files}
        real_paths = {path: resolve(path, recipe.links) for path in inputs if path.partition("/")[0] in recipe.links}
        sources = [source for source in recipe.sources if source.is_file]
        relative = relocation.relative_layout(recipe, [*real_paths, *(source.path for source in sources)])
        size = sum(os.path.getsize(real) for real in real_paths.values() if os.path.isfile(real))
        self.is_too_large = size > MAX_TREE_BYTES
        self._files: dict[str, bytes] = {}
        if not self.is_too_large:
            self._files |= {relative.files[path]: include_scan.content(real) for path, real in real_paths.items()}
        self._files |= {relative.files[source.path]: source.text for source in sources}
        self.roots = relative.roots
        self.name = digest_of([relative.roots, {path: digest(data) for path, data in self._files.items()}])
        self._executor = executor
        self._lock = threading.Lock()
        self._handle: Any = None
        self._sent = False

    def send_once(self, submit: Callable[[object], Any]) -> None:
        with self._lock:
            if not self._sent:
                submit(self.handle())
                self._sent = True

    def handle(self) -> Any:
        """Return the files for a task, or a reference to them if the executor has an upload method, `share`."""
        if self._handle is None:
            share = getattr(self._executor, "share", None)
            self._handle = share(self._files) if share else self._files
        return self._handle


class Dispatcher:
    """Sends builds to an executor's workers, and stores their artifacts in this machine's cache."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._trees_by_recipe: dict[Recipe, _Tree] = {}
        self._trees_by_name: dict[str, _Tree] = {}

    def build(self, recipes: Sequence[Recipe], settings: Settings) -> list[Recipe]:
        """Build variants of one source on a worker. Return those that are now cached. The caller builds the rest."""
        store = Store(settings)
        first = recipes[0]
        tree = self._tree_for(first, settings)
        # Debug line information must contain this machine's paths, so such builds stay local.
        if first.has_real_paths or tree.is_too_large:
            return []
        keyed = lookup.key_as_built(first, store)
        relocated = tuple(recipe._replace(roots=tree.roots, compiler=keyed.recipe.compiler) for recipe in recipes)
        request = RemoteJob(relocated, tree.name, keyed.toolchain.identity, settings.timeout)
        lost_worker = ""
        for _ in range(ATTEMPTS):
            try:
                reply = self._ask(request, tree)
            except Error:
                raise
            except Exception as error:  # Each kind of executor raises its own exception for a lost worker.
                lost_worker = f"a worker was lost while building {first.label}: {error!r}"
                log.info(lost_worker)
                continue
            try:
                if reply.built is None:
                    raise ToolchainError(reply.refusal)
                results = zip(recipes, reply.built, strict=True)
                return [recipe for recipe, built in results if built and _accept(recipe, built, store)]
            except ToolchainError as error:  # The next attempt may reach a worker with the right toolchain.
                lost_worker = ""
                refusal = error
        if not lost_worker:
            raise ToolchainError(f"a worker was refused for {first.label}: {refusal}.")
        log.warn_once("lost worker", f"{lost_worker}. After {ATTEMPTS} tries, kilnjit builds on this machine.")
        return []

    def _tree_for(self, recipe: Recipe, settings: Settings) -> _Tree:
        """Return the recipe's tree. Recipes with identical files share a tree, so that the files are sent only once."""
        any_variant = recipe._replace(entries=(), target=())
        with self._lock:
            if any_variant not in self._trees_by_recipe:
                tree = _Tree(recipe, settings, self._executor)
                self._trees_by_recipe[any_variant] = self._trees_by_name.setdefault(tree.name, tree)
            return self._trees_by_recipe[any_variant]

    def _ask(self, request: RemoteJob, tree: _Tree) -> Reply:
        def call_worker(function: Callable[..., Any], *arguments: object) -> Any:
            future = self._executor.submit(function, *arguments)
            deadline = time.monotonic() + request.timeout * (len(request.recipes) + 1)
            try:
                while not concurrent.futures.wait([future], processes.POLL_SECONDS).done:
                    parallel.check_cancelled()
                    if time.monotonic() > deadline:
                        raise TimeoutError("it did not answer in time")
            finally:
                future.cancel()
            return future.result()

        tree.send_once(lambda files: call_worker(install, tree.name, files))
        reply: Reply = call_worker(work, request)
        if not reply.refusal and reply.built is None:  # This worker lacks the tree, so resend with the files.
            reply = call_worker(work, request, tree.handle())
        return reply


def _accept(recipe: Recipe, built: RemoteResult, store: Store) -> bool:
    """Cache a worker's artifact if its toolchain and inputs match this machine's. Return whether it was cached.

    Raise a ToolchainError if the worker is unsuitable.
    """
    keyed = lookup.key_as_built(recipe._replace(compiler=built.compiler), store)
    if built.identity != keyed.toolchain.identity:
        raise ToolchainError(_describe_mismatch(keyed.toolchain.identity, built.identity))
    outcome = lookup.import_artifact(recipe, keyed, built.artifact, store, "a worker built it")
    if isinstance(outcome, Artifact):
        lookup.upload(keyed.key, built.artifact, store.settings)
        return True
    changed = outcome
    was_read = file_state.is_content(built.artifact.inputs[changed])
    if was_read and not relocation.is_user_file(changed, recipe, store.settings.header_path):
        raise ToolchainError(f"its {resolve(changed, keyed.key.links)} is not the same as this machine's")
    log.info(f"{changed} was different on a worker, so {recipe.label} is built on this machine")
    return False


def _describe_mismatch(here: Mapping[str, str], there: Mapping[str, str]) -> str:
    names = [name for name in {**here, **there} if here.get(name) != there.get(name)]
    return "; ".join(f"its {name} is {there.get(name, 'unset')}, not {here.get(name, 'unset')}" for name in names)


# The functions below run on the worker.


def _tree_folder(name: str, settings: Settings) -> str:
    return f"{Roots(settings).written() or settings.temp_folders[0]}/{SOURCES}/tree-{name}"


def install(name: str, files: Files) -> None:
    folder = _tree_folder(name, read_settings())
    root = os.path.dirname(os.path.dirname(folder))
    if not os.path.isdir(folder):
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        draft = scratch.create([f"{root}/{STAGING}", root], 0o777)
        try:
            write_tree(draft, files)
            os.rename(draft, folder)
            ledger.add(root, sum(map(len, files.values())), len(files))
        except OSError:
            if not os.path.isdir(folder):  # If the folder exists, another process has installed the same tree.
                raise
        finally:
            scratch.remove(draft)


def work(request: RemoteJob, files: Files | None = None) -> Reply:
    settings = read_settings()._replace(timeout=request.timeout)
    if files is not None:
        install(request.tree_name, files)
    folder = _tree_folder(request.tree_name, settings)
    if not os.path.isdir(folder):
        return Reply()
    os.utime(folder)
    store = Store(settings)
    first = request.recipes[0]
    try:
        roots = tuple(os.path.normpath(f"{folder}/{root}") for root in first.roots)
        for root in roots:  # A path such as `a/../b.h` needs `a` to exist, even if `a` is empty.
            os.makedirs(root, exist_ok=True)
        recipes = [relocation.with_local_torch(recipe._replace(roots=roots)) for recipe in request.recipes]
        required = _with_framework(request.identity, first)
        available = _with_framework(lookup.key_recipe(recipes[0], store).toolchain.identity, recipes[0])
    except ToolchainError as error:
        return Reply(refusal=f"on {os.uname().nodename}, {str(error).rstrip('.')}")
    if available != required:
        return Reply(refusal=f"on {os.uname().nodename}, {_describe_mismatch(required, available)}")
    build_by_halves(recipes, settings)
    return Reply(built=tuple(_build_one(recipe, store) for recipe in recipes))


def _with_framework(identity: dict[str, str], recipe: Recipe) -> dict[str, str]:
    return identity | {"framework": recipe.facts()["framework"]}


def _build_one(recipe: Recipe, store: Store) -> RemoteResult | None:
    try:
        artifact = obtain_unconditionally(recipe, store.settings)
    except Error:  # The sending machine then builds it too, so that the error shows the user's own paths.
        return None
    if artifact.why_uncacheable:
        return None
    keyed = lookup.key_as_built(recipe, store)
    with_ptx = artifact._replace(ptx=store.read_ptx(artifact) or None)
    return RemoteResult(keyed.recipe.compiler, keyed.toolchain.identity, with_ptx)
