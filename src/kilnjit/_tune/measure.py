"""Measures candidates. Each runs on a capture, in its own process, so none can spoil the caller's arrays or device."""

from __future__ import annotations

import contextlib
import numbers
import operator
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kilnjit._api import precompile
from kilnjit._api.callables import Function, Kernel
from kilnjit._backends.device import Device
from kilnjit._build import bundle_inputs
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import snapshot, transfer
from kilnjit._formats.capture import Launch, Manifest, NoteKind
from kilnjit._recipe import template_args
from kilnjit._recipe.options import NAMES as OPTION_NAMES
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay import rebuild
from kilnjit._replay.child import variables_of
from kilnjit._replay.messages import OtherBinary, ReplayOutcome, ReplayRequest, output_name
from kilnjit._replay.replay import Difference, run_in_child
from kilnjit._system import file_state, log, paths, progress, settings
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CompileError,
    Error,
    LaunchError,
    NotPrebuiltError,
    ToolchainError,
    suggestion,
)

Candidate = Mapping[str, Any]
Trials = tuple[tuple[float | None, str], ...]  # Each candidate's seconds, or why it was dropped.


_UNCHANGED = "the reference changed no output, so a candidate that does nothing will pass. Clear the outputs first."


def _check_is_comparable(manifest: Manifest) -> None:
    for note, kind in zip(manifest.notes, manifest.note_kinds, strict=True):
        if kind == NoteKind.INCOMPARABLE:
            raise ArgumentError(f"{manifest.signature}\n  cannot be tuned: {note} Use arrays for inputs and outputs.")
        if kind == NoteKind.UNFOLLOWED:
            log.warn(f"tuning {manifest.name}: {note}")


def show(candidate: Candidate) -> str:
    return ", ".join(f"{name}={value}" for name, value in candidate.items()) or "as it is"


class Entrant:
    def __init__(self, function: Function | Kernel, candidate: Candidate, launch: Mapping[str, Any]) -> None:
        if not isinstance(candidate, Mapping):
            raise ArgumentError(
                f"a candidate is a dict, such as {{'template': (128, 4), 'block': 128}}, but got {candidate!r}."
            )
        own = ("template", *Launch._fields)
        if unknown := [name for name in candidate if name not in (*own, *OPTION_NAMES)]:
            advice = (
                suggestion(unknown[0], [*own, *OPTION_NAMES]) or " It takes 'template', launch keywords and options."
            )
            raise ArgumentError(f"a candidate cannot have {unknown[0]!r}.{advice}")
        options = {name: value for name, value in candidate.items() if name not in own}
        self.candidate, self.function = candidate, function.with_options(**options)
        if (arguments := candidate.get("template")) is not None:
            self.function = self.function[tuple(arguments) if isinstance(arguments, list) else arguments]
        self.launch = {**launch, **{name: candidate[name] for name in Launch._fields if name in candidate}}
        self.shape = _launch_of(self.launch) if isinstance(function, Kernel) else None
        if self.launch and not self.shape:
            raise ArgumentError(f"{function!r} is a host function, so it takes no {next(iter(self.launch))}=.")

    def facts(self, device: int | None) -> object:
        return [self.function._name, self.shape, self.recipe(device).portable_facts()]

    def recipe(self, device: int | None) -> Recipe:
        program, on_device = self.function._program, isinstance(self.function, Kernel)
        entry_source = program.candidate_sources(
            template_args.split_name(self.function._name)[0] if self.function._name else "", on_device
        )[0]
        return program.recipe(on_device, entry_source, (), device, program.sources.read())[0]

    def checks(self) -> object:
        """The options that are in no recipe, but decide whether and how it is built and called."""
        options = self.function._program.options.under(settings.read())
        compiler = "" if options.compiler == "auto" else os.path.basename(options.compiler)
        found = [compiler, options.forbid_spills, options.forbid_local_memory, options.dtypes]
        return found if any(found) else None

    def headers(self, device: int | None, environment: settings.Settings) -> list[str]:
        origin = self.function._origin(device)
        assert origin is not None
        return sorted(filter(file_state.is_content, bundle_inputs.user_headers(*origin[:2], environment).values()))


def _launch_of(given: Mapping[str, Any]) -> Launch:
    def extent(value: Any) -> Any:
        return (*map(operator.index, value if isinstance(value, Sequence) else [value]), 1, 1)[:3]

    try:
        cluster = None if given.get("cluster") is None else extent(given["cluster"])
        switches = (bool(given.get(name)) for name in ("cooperative", "pdl"))
        return Launch(
            extent(given["grid"]), extent(given["block"]), operator.index(given.get("smem") or 0), cluster, *switches
        )
    except (KeyError, TypeError):
        raise ArgumentError(
            f"each candidate needs whole numbers for grid= and block=, but one has {dict(given)}."
        ) from None


class Contest:
    def __init__(self, order: ReplayRequest, timeout: float, scratch: str, device: Device) -> None:
        self._order, self._timeout, self._scratch, self._device = order, timeout, scratch, device
        self._index = device.index_to_build_for
        self._expected = f"{scratch}/expected"
        self.failed_builds: list[tuple[Entrant, CompileError]] = []
        os.mkdir(self._expected)

    def run(self, entrants: list[Entrant], model: Any, args: Sequence[Any] | None) -> Trials:
        everyone = [*([model] if isinstance(model, Entrant) else []), *entrants]
        problems: dict[Entrant, str] = {}
        try:
            self._device.within(lambda: precompile.precompile([entrant.function for entrant in everyone]))
        except CompileError as error:
            failures = dict(error.failures)
            for failure in failures.values():  # These say nothing against a candidate.
                if isinstance(failure, NotPrebuiltError | ToolchainError):
                    raise failure from None
            for item in everyone:
                if isinstance(refusal := failures.get(item.function), CompileError):
                    self.failed_builds.append((item, refusal))
            problems = {item: _first_line(failures[item.function]) for item in everyone if item.function in failures}
        if args is not None:
            self._capture([item for item in everyone if item not in problems], problems, args, model)
        if len(problems) < len(everyone):
            _check_is_comparable(capture_folder.read(self._order.folder))
        judged = callable(model)
        times: dict[Entrant, float] = {}
        with progress.showing("tuning", len(everyone)) as advance:
            for entrant in everyone:
                if entrant not in problems:
                    found = self._try(entrant, judged)
                    if found.error or found.differences:
                        problems[entrant] = _first_line(
                            found.error[1] if found.error else Difference(*found.differences[0])
                        )
                    else:
                        times[entrant] = statistics.median(found.seconds)
                        if not judged:
                            self._adopt(found)
                        judged = True
                if entrant is model and entrant in problems:
                    raise LaunchError(f"the reference cannot be run: {problems[entrant]}")
                advance()
        if not times.keys() & entrants:
            lines = (f"{show(entrant.candidate)}: {problems[entrant]}" for entrant in entrants[:10])
            raise LaunchError("\n  ".join(["no candidate is both runnable and right:", *lines]))
        return tuple((times.get(entrant), problems.get(entrant, "")) for entrant in entrants)

    def _adopt(self, found: ReplayOutcome) -> None:
        self._order = self._order._replace(returned=found.returned)
        if not found.wrote and found.returned is None:
            log.warn(_UNCHANGED)

    def _capture(self, built: list[Entrant], problems: dict[Entrant, str], args: Sequence[Any], model: Any) -> None:
        steps, refusals = [], []
        for entrant in built:
            try:
                steps.append(entrant.function.bind(*args, **entrant.launch))
            except Error as error:
                refusals.append(error)
                problems[entrant] = str(error).splitlines()[-1].strip()
        if refusals and not steps:
            raise refusals[0]
        if steps:
            taken = snapshot.Snapshot(steps[0])
            taken.plan()
            os.mkdir(self._order.folder)
            taken.save_inputs(self._order.folder)
            if callable(model):
                self._follow(model, args, taken)

    def _follow(self, reference: Callable[..., Any], args: Sequence[Any], taken: snapshot.Snapshot) -> None:
        """Run a Python reference on the caller's own arrays, keep what it wrote or returned, and put them back."""
        manifest, device = taken.manifest, taken.device
        written = [view for view in manifest.views if view.written]

        def keep(result: Any) -> None:
            device.synchronize()
            given = list(result) if isinstance(result, tuple | list) else [result]
            arrays = [array for array in map(snapshot.describe, given) if array]
            outputs = [view for view in written if not view.name.startswith("::")]
            layouts = ([(item.dtype, item.shape, item.strides) for item in side] for side in (arrays, outputs))
            is_number = isinstance(result, numbers.Number) and manifest.result.kind != "none"
            if result is not None and not is_number and not (arrays and operator.eq(*layouts)):
                wanted = ", ".join(f"{v.name} ({v.dtype} {[*v.shape]}, strides {[*v.strides]})" for v in outputs)
                raise ArgumentError(f"the reference must write its outputs, or return arrays laid out as {wanted}.")
            returned = dict(zip(outputs, arrays, strict=False))
            for view in written:
                start, size = view.span
                span = taken.span(view.region, start, size)
                if array := returned.get(view):
                    span = transfer.Span(device, array.memory, array.address + start - view.offset, size)
                transfer.save(span, self._expected, output_name(view))
            if is_number:
                number = result.item() if hasattr(result, "item") else result
                self._order = self._order._replace(returned=snapshot.result_text(manifest.result, number))
            elif not arrays and not any(map(has_changed, {view.region for view in written})):
                log.warn(_UNCHANGED)

        def has_changed(index: int) -> bool:
            region = manifest.regions[index]
            return transfer.differs(taken.span(index, 0, region.size), self._order.folder, region.input)

        def put_back() -> None:
            for index, region in enumerate(manifest.regions):
                if region.input and index in {view.region for view in written}:
                    transfer.load(taken.span(index, 0, region.size), self._order.folder, region.input)
            device.synchronize()

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(device.within, put_back)
            result = reference(*args)
            device.within(lambda: keep(result))

    def _try(self, entrant: Entrant, judged: bool) -> ReplayOutcome:
        origin = entrant.function._origin(self._index)
        assert origin is not None and origin[2].signature is not None
        try:
            rebuild.check_fits(origin[2].signature, capture_folder.read(self._order.folder))
        except CaptureError as error:
            return ReplayOutcome(error=("CaptureError", str(error)))
        paths.write_tree(self._scratch, {"binary": origin[1].binary})
        code = OtherBinary(f"{self._scratch}/binary", origin[2].symbol, variables_of(origin[1]))
        expected, output = (self._expected, None) if judged else ("", self._expected)
        order = self._order._replace(code=code, launch=entrant.shape, expected=expected, output=output)
        return run_in_child(order, self._timeout)[0]


def _first_line(problem: object) -> str:
    """With the next, if the first is only a signature."""
    first, *rest = str(problem).splitlines() or [""]
    return " ".join(line.strip() for line in (first, *rest[: first.endswith(")")]))
