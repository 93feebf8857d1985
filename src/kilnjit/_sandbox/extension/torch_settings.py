"""Carries to the sandbox the settings of torch's that can change what a call does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kilnjit._devices.device import Device


class TorchSettings(NamedTuple):
    """Captures store the names of these fields, so a new field needs a default."""

    has_grad: bool
    is_inference: bool
    default_dtype: torch.dtype
    autocast_dtypes: dict[str, torch.dtype]  # By the kind of device, where autocast is on.
    is_deterministic: bool
    precisions: tuple[str, bool] | None  # That of matrix products, and whether cuDNN may use TF32.
    thread_count: int
    random_states: dict[str, bytes]
    is_on_side_stream: bool

    @staticmethod
    def current(device: Device) -> TorchSettings:
        kinds = ["cpu"] if device.is_host else ["cpu", device.memory]
        return TorchSettings(
            has_grad=torch.is_grad_enabled(),
            is_inference=torch.is_inference_mode_enabled(),
            default_dtype=torch.get_default_dtype(),
            autocast_dtypes={kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)},
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
            precisions=_precisions(),
            thread_count=torch.get_num_threads(),
            random_states={kind: bytes(_generator(kind, device).get_state().tolist()) for kind in kinds},
            is_on_side_stream=bool(device.stream),
        )

    def adopt(self, device: Device) -> None:
        """Give this process the lasting settings. Only a sandbox may do this."""
        torch.set_default_dtype(self.default_dtype)
        torch._C._set_deterministic_algorithms(self.is_deterministic)
        torch._C._set_deterministic_fill_uninitialized_memory(False)  # That would hide what the call leaves unwritten.
        if self.precisions:
            torch.set_float32_matmul_precision(self.precisions[0])
            torch.backends.cudnn.allow_tf32 = self.precisions[1]
        if torch.get_num_threads() != self.thread_count:
            torch.set_num_threads(self.thread_count)
        if not device.is_host:
            module = torch.get_device_module(device.memory)
            module.set_device(device.index)
            stream = module.Stream() if self.is_on_side_stream else module.default_stream()
            module.set_stream(stream)
            device.stream = stream.cuda_stream

    def restart_random_numbers(self, device: Device) -> None:
        for kind, state in self.random_states.items():
            _generator(kind, device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for kind, dtype in self.autocast_dtypes.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield


def _precisions() -> tuple[str, bool] | None:
    with contextlib.suppress(RuntimeError):  # These raise if the program has used torch's newer names for them.
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    return None


def _generator(kind: str, device: Device) -> torch.Generator:
    if kind == "cpu":
        return torch.default_generator
    module = torch.get_device_module(kind)
    module.init()
    generator: torch.Generator = module.default_generators[device.index]
    return generator
