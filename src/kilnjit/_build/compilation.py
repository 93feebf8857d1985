"""Compiles a recipe, makes sure that no input changed during the compile, and stores the result."""

from __future__ import annotations

import time
from collections.abc import Sequence

from kilnjit import _toolchains
from kilnjit._build import clock_macros, job_limit
from kilnjit._build.lookup import KeyedRecipe, upload
from kilnjit._build.observed_inputs import ObservedInputs
from kilnjit._build.retries.stages import WorkspaceRetries
from kilnjit._build.stage_cache import StageCache
from kilnjit._cache import explain
from kilnjit._cache.store import Store
from kilnjit._model import queries, template_args
from kilnjit._model.artifact import Artifact, Report
from kilnjit._model.recipe import Recipe
from kilnjit._system import counters, file_state, log
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import CompileError, SourceChangedError

ATTEMPTS = 3
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE.
_MAX_CLOCK_LAG_NS = 20_000_000


class Compilation:
    """One compile of one recipe (a build's inputs), or of several recipes that differ only in the template variant."""

    def __init__(self, variants: Sequence[KeyedRecipe], store: Store) -> None:
        # Reading the cache limits validates them, so a bad value is reported before any time is spent compiling.
        _ = store.settings.cache_bytes, store.settings.cache_files
        self._variants = variants
        self._toolchain = variants[0].toolchain
        self._store = store
        self._reasons = [explain.why_built(store, variant.key) for variant in variants]
        self._start = time.monotonic()
        for variant, reason in zip(variants, self._reasons, strict=True):
            counters.misses.add()
            log.info(f"building {variant.key.label} with {variant.toolchain.name}: {reason}")

    def run(self, settings: Settings, objects: Sequence[Artifact] = ()) -> None:
        """Build the binary. If the recipe has several sources, they are already compiled, so just link `objects`."""
        recipe = self._variants[0].recipe
        if len(self._variants) > 1:
            entries = [entry for variant in self._variants for entry in variant.recipe.entries or ()]
            recipe = recipe._replace(entries=tuple(entries))
        self._compile_until_stable(recipe.as_compiled(), settings, objects)
        self._seconds = time.monotonic() - self._start
        # A link is not counted as a build, because each object was already counted.
        if not recipe.parts():
            counters.builds.append(self._seconds)
        log.info(f"built {recipe.label} in {self._seconds:.2f} s")

    def publish(self) -> list[Artifact]:
        """Store each variant as if it had been built alone, in the local cache and in the remote cache."""
        published = []
        for variant, reason in zip(self._variants, self._reasons, strict=True):
            artifact = self._artifact
            if len(self._variants) > 1:
                artifact = artifact._replace(report=_report_of_variant(artifact.report, variant.recipe))
            if not artifact.why_uncacheable:
                artifact = self._store.publish(variant.key, artifact, self._stamps, reason, self._seconds)
                upload(variant.key, artifact, self._store.settings)
            published.append(artifact)
        return published

    def _compile_until_stable(self, recipe: Recipe, settings: Settings, objects: Sequence[Artifact]) -> None:
        """Compile, and repeat if an input file changed during the compile.

        The first attempt cannot know its inputs in advance, so it counts an input as changed if the file is dated after
        the compile's start. Retries compare each file's stamp (inode, size and times) before and after the compile.
        That comparison works even if the filesystem's clock is wrong.
        """
        links = {**recipe.links, **self._toolchain.links}
        object_inputs, _ = file_state.merge(part.inputs for part in objects)
        earlier_stamps: dict[str, bytes] = {}
        for _ in range(ATTEMPTS):
            start = time.time_ns()
            stages = StageCache(self._toolchain, settings)
            output, observed = self._compile_once(recipe, settings, stages, objects, start)
            if observed.edited_source:
                raise SourceChangedError(resolve(observed.edited_source, links))
            inputs, conflict = file_state.merge([object_inputs, *stages.inputs, observed.state])
            changed = conflict or observed.changed_since(start, earlier_stamps)
            if not changed:
                break
            log.info(f"{resolve(changed, links)} changed while {recipe.label} was building")
            earlier_stamps = observed.stamps

        problem = f"{resolve(changed, links)} keeps changing" if changed else observed.blind_spot
        if not problem and not recipe.parts():
            problem = observed.why_timed(settings, stages.inputs)
        if problem:
            log.warn_once(problem, f"{problem}, so this build of {recipe.label} is not cached.")
        else:
            # An object that is uncacheable only for using __DATE__ may still be shipped. So report other reasons first.
            reasons = [part.why_uncacheable for part in objects if part.why_uncacheable]
            problem = min(reasons, key=clock_macros.is_the_reason, default="")
        binary, suffix, report, ptx = output
        self._artifact = Artifact(binary, suffix, report, inputs, links, ptx, why_uncacheable=problem)
        self._stamps = observed.trusted_stamps(inputs)

    def _compile_once(
        self, recipe: Recipe, settings: Settings, stages: StageCache, objects: Sequence[Artifact], start: int
    ) -> tuple[Output, ObservedInputs]:
        """Compile, and return the output and the files read. On failure, attach those files to the CompileError."""
        toolchain = self._toolchain
        with Workspace(recipe, toolchain, settings) as workspace:
            workspace.slots = job_limit.MachineSlots(recipe, self._store)
            workspace.stages = stages
            workspace.retries = WorkspaceRetries(workspace)
            if recipe.roots:
                _wait_for_file_clock(start)
            try:
                backend = _toolchains.get(recipe.backend)
                output = backend.compile(recipe, toolchain, workspace, objects)
                if query := queries.of(recipe):
                    output = backend.read_answer(query, output, workspace)
            except CompileError as error:
                observed = ObservedInputs(workspace.observation(), recipe, toolchain, settings)
                if observed.is_reliable(start):
                    error._inputs = observed.state
                raise
            return output, ObservedInputs(workspace.observation(), recipe, toolchain, settings)


def _report_of_variant(report: Report, variant: Recipe) -> Report:
    """Extract one variant's report from the report of a whole batch."""
    entries = [
        entry
        for entry in report.entries
        if variant.entries == (template_args.join_name(entry.name, "", entry.overload),)
    ]
    # The binary also contains the other variants' template variables. This variant never uses them, so clear
    # `is_state`. Otherwise kilnjit would falsely warn that several binaries each have their own copy of a variable.
    variables = [
        variable._replace(is_state=False) if "<" in variable.name else variable for variable in report.variables
    ]
    return report._replace(entries=tuple(entries), variables=tuple(variables))


def _wait_for_file_clock(start: int) -> None:
    """Wait until the coarse clock used for file times passes `start`, so that any later edit is dated after `start`."""
    while 0 <= start - time.clock_gettime_ns(_FILE_CLOCK) < _MAX_CLOCK_LAG_NS:
        time.sleep(0.0002)
