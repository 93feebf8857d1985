"""The Python side of the Ascend stand-ins: a CANN toolkit, and a torch_npu whose work waits in a queue."""

import json
import subprocess
import sys
import threading
import types
from pathlib import Path

import torch

from tests.helpers import script, write

HERE = Path(__file__).parent


def build_library(toolkit, name, *flags):
    (toolkit / "lib64").mkdir(parents=True, exist_ok=True)
    common = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name}.so"]
    subprocess.run(["g++", *common, *flags, HERE / f"{name}.cpp", "-o", toolkit / f"lib64/{name}.so"], check=True)


def install_bisheng(toolkit, folder="compiler"):
    write(toolkit, {"include/pto/pto-inst.hpp": "", "include/pto/npu/device_only.hpp": ""})
    return script(toolkit / folder / "ccec_compiler/bin/bisheng", f'exec {sys.executable} {HERE}/bisheng.py "$@"')


class Log:
    def __init__(self, path):
        self.path = path

    def take(self, call):
        """What has been logged since the last look."""
        events = list(map(json.loads, self.path.read_text().splitlines())) if self.path.exists() else []
        self.path.write_text("")
        return [event for event in events if event["call"] == call]


class NpuTensor(torch.Tensor):
    index_of_device = 0

    @property
    def device(self):
        return types.SimpleNamespace(type="npu", index=self.index_of_device)


def on_npu(tensor, device=0):
    moved = tensor.as_subclass(NpuTensor)
    moved.index_of_device = device
    return moved


class Stream:
    def __init__(self, npu, handle):
        self._npu, self._handle = npu, handle

    @property
    def npu_stream(self):
        while self._npu.queue:
            self._npu.queue.pop(0)()
        return self._handle


class TorchNpu(threading.local):
    """`torch.npu`. Each thread has its own current device."""

    def __init__(self):
        self.queue, self.index, self.streams = [], 0, {0: 0x100, 1: 0x200}

    def current_device(self):
        return self.index

    def set_device(self, index):
        self.index = index

    def current_stream(self):
        return Stream(self, self.streams[self.index])
