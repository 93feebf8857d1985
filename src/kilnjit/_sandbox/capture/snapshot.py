"""Saves a call of one of kilnjit's own callables: a function, a kernel or an operator."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit import _core
from kilnjit._model import template_args
from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.formats.capture import (
    ALIGNMENT,
    Argument,
    Launch,
    Manifest,
    NoteKind,
    Region,
    StoredType,
    View,
    stored_target,
)
from kilnjit._model.recipe import Recipe
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.arguments import ArgumentReader
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._variables.images import image_of
from kilnjit.errors import CaptureError

VARIABLE_PREFIX = "::"  # The view of a global variable `v` is named "::v".
RAW_PREFIX = "*"  # The view of the memory around a raw address `p` is named "*p".
POISON = "ff"  # The sandbox fills outputs with this byte (in hex) before a call. Most float dtypes read it as NaN.
_MAX_VARIABLES_IN_NOTE = 8


def result_text(type: StoredType, result: object) -> str | None:
    """Return a call's result as text. Return None for an address or a struct: addresses and padding vary by process."""
    return repr(result) if type.kind in ("integer", "real", "complex", "text") else None


def fresh_state_note(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_VARIABLES_IN_NOTE])
    if len(names) > _MAX_VARIABLES_IN_NOTE:
        listed += f" and {len(names) - _MAX_VARIABLES_IN_NOTE} more"
    return f"its library's variables start afresh in another process: {listed}."


class Snapshot(BaseSnapshot):
    def __init__(self, step: _core.Step, follows_raw_addresses: bool = False) -> None:
        """With `follows_raw_addresses`, also save the memory around any argument that is a bare address."""
        self._follows_raw_addresses = follows_raw_addresses
        call = step._describe()
        self.callable = call["callable"]
        self.variant = call["variant"]
        self._given_arguments = call["arguments"]  # Pairs of a Python value and the bytes that C++ receives.
        device_index = call["device"]
        origin = self.callable._origin(device_index if device_index >= 0 else None)
        if not origin:
            raise CaptureError("its library was not built by kilnjit")
        self.origin: tuple[Recipe, Artifact, EntryPoint] = origin
        recipe, artifact, entry = origin
        super().__init__(call["platform"].open_device(device_index, call["stream"]), recipe, artifact)
        self._signature = entry.signature
        self._planned_signature = call["signature"]
        self._reader = ArgumentReader(self.device, bool(call["launch"]), self.note)
        self.may_hold_addresses = self._reader.may_hold_addresses
        self.manifest = Manifest(
            name=template_args.join_name(entry.name, "", entry.overload),
            signature=str(entry.signature),
            target=stored_target(call["platform"].name, is_kernel=bool(call["launch"])),
            device="",
            binary=self._binary_blob(),
            symbol=entry.symbol,
            result=StoredType.of(entry.signature.result),
            arguments=(),
            regions=(),
            views=(),
            launch=Launch(**call["launch"]) if call["launch"] else None,
            success=self.variant.success if self.variant else None,
        )

    def save_outputs(self, folder: str, result: object) -> None:
        views = self.device.within(lambda: self._save_written_views(folder))
        if self.variant and isinstance(result, tuple) and result:  # An Op returns (*outputs, C++ result).
            result = result[-1]
        returned = result_text(self.manifest.result, result)
        self.manifest = self.manifest._replace(views=views, outcome="returned", returned=returned)
        capture_folder.write(folder, self.manifest)

    def _describe_call(self) -> None:
        arguments = self._reader.read(self._signature, self._planned_signature, self._given_arguments)
        if self.manifest.result.kind == "encoded":
            self.note(NoteKind.INCOMPARABLE, f"its result is a {self.manifest.result.text}, which is not compared.")
        if self.manifest.result.kind == "record":
            self.note(NoteKind.INCOMPARABLE, "its result is a struct, which is not compared.")
        self._group_into_regions(self._reader.views)
        if self.manifest.launch:
            self._add_device_variables()
        else:
            self._note_host_variables()
        relative = tuple(map(self._relative_to_region, arguments))
        self.manifest = self.manifest._replace(arguments=relative)

    def _add_device_variables(self) -> None:
        for name, symbol, is_state in self.artifact.report.variables:
            if is_state:
                variable = self.callable.symbol(name, device=self.device.index)
                region = Region(self.device.memory, variable.size, symbol=symbol)
                self.add_region(VARIABLE_PREFIX + name, region, variable._address)

    def _note_host_variables(self) -> None:
        """Note that the variables which a host function may use are not saved."""
        recipe, artifact, entry = self.origin
        variables = [variable for variable in artifact.report.variables if variable.is_state]
        if not variables:
            return
        image = image_of(recipe, artifact)
        unused = {item.node for item in image.variables} - image.reached_by(entry)
        unused_symbols = set(map(image.name_of, unused))
        unused_symbols -= {image.name_of(item.node) for item in image.variables if item.node not in unused}
        if names := [variable.name for variable in variables if variable.symbol not in unused_symbols]:
            self.note(NoteKind.FRESH_STATE, fresh_state_note(names))

    def _relative_to_region(self, argument: Argument) -> Argument:
        """Return the argument with its address expressed as a region and an offset.

        A raw address (one passed without an array) is converted only if it points into a saved region.
        """
        if argument.fields:
            return argument._replace(fields=tuple(map(self._relative_to_region, argument.fields)))
        if argument.kind in ("address", "tensor_map"):
            view = next(view for view in self.manifest.views if view.name == argument.name)
            return argument._replace(region=view.region, offset=view.offset)
        if argument.kind != "raw":
            return argument
        address = argument.offset
        may_follow = self._follows_raw_addresses and not self.place_of(address)
        if may_follow and (around := self.device.memory_around(address)):
            memory, start, size = around
            self.add_region(RAW_PREFIX + argument.name, Region(memory, size, remainder=start % ALIGNMENT), start)
        if place := self.place_of(address):
            return argument._replace(kind="address", region=place[0], offset=place[1])
        self.note(NoteKind.INCOMPARABLE, f"{argument.name} is a raw address, which was not followed.")
        return argument._replace(kind="value", offset=0, shown=f"{address:#x}")

    def _save_written_views(self, folder: str) -> tuple[View, ...]:
        self.device.synchronize()
        views = []
        for index, view in enumerate(self.manifest.views):
            if view.written:
                blob = transfer.save(self.span(view.region).part(*view.span), folder, f"output-{index}.bin")
                view = view._replace(output=blob)
            views.append(view)
        return tuple(views)
