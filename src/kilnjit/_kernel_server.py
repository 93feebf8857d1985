"""Gives a program the code of its on-demand kernels. The program starts this server at the first use of a kernel.

The client is _toolchains/cuda/on_demand/runtime/server.h, which is compiled into installed packages. So this module's
name, `serve` and the protocol must never change. Standard input is a socket. A *field* is a size in eight bytes,
followed by that much data.

1. The client sends four fields: its binary's path, a symbol, the devices' targets, and the source's device text.
2. The server confirms with an empty field.
3. The server sends three fields: an error message or nothing, a module's symbols, and that module's code.
"""

import contextlib
import os
import select
import signal
import sys
from typing import BinaryIO

from kilnjit._build import on_demand, record_writer
from kilnjit._cpp import demangling
from kilnjit._model.formats import device_text
from kilnjit._model.formats.modules import DeviceModule
from kilnjit._system import environment, settings, threads
from kilnjit.errors import Error

_SOCKET = 0
_STDOUT = 1
_STDERR = 2
_SIZE_BYTES = 8
_REQUEST_FIELDS = 4
_IDLE_SECONDS = 30


def serve() -> None:
    if os.fork():  # The program waits for this process, and so is left with no child.
        os._exit(0)
    os.closerange(_STDERR + 1, os.sysconf("SC_OPEN_MAX"))
    with contextlib.suppress(OSError):
        os.dup2(_STDERR, _STDOUT)  # The server must not write among the program's results.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings.added_bundles.extend(filter(os.path.exists, environment.get(settings.ADDED_BUNDLES_VARIABLE).split("\n")))
    threads.start(_stop_when_client_is_gone, "client")
    try:
        with open(_SOCKET, "rb", closefd=False) as requests, open(_SOCKET, "wb", closefd=False) as replies:
            while select.select([_SOCKET], [], [], _IDLE_SECONDS)[0]:
                request = [_read_field(requests) for _ in range(_REQUEST_FIELDS)]
                _write_fields(replies, b"")
                _write_fields(replies, *_answer(*request))
    except (KeyboardInterrupt, EOFError, ConnectionError):
        pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _stop_when_client_is_gone() -> None:
    poller = select.poll()
    poller.register(_SOCKET, select.POLLRDHUP)
    poller.poll()
    os.kill(os.getpid(), signal.SIGTERM)


def _read_field(file: BinaryIO) -> bytes:
    head = file.read(_SIZE_BYTES)
    size = int.from_bytes(head, sys.byteorder)
    data = file.read(size)
    if len(head) + len(data) < _SIZE_BYTES + size:
        raise EOFError
    return data


def _write_fields(file: BinaryIO, *fields: bytes) -> None:
    for field in fields:
        file.write(len(field).to_bytes(_SIZE_BYTES, sys.byteorder))
        file.write(field)
    file.flush()


def _answer(library: bytes, symbol: bytes, devices: bytes, text: bytes) -> tuple[bytes, bytes, bytes]:
    try:
        module = _module_with(symbol.decode(), os.fsdecode(library), devices.decode().split(), text)
    except Error as error:
        problem = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except KeyboardInterrupt:
        problem = "the compile was interrupted."
    else:
        return b"", "\n".join(module.symbols).encode(), module.code
    name = demangling.without_arguments(symbol.decode())
    return f"kilnjit has no code for {name}: {problem}".encode(errors="replace"), b"", b""


def _module_with(symbol: str, library: str, devices: list[str], data: bytes) -> DeviceModule:
    current = settings.read()
    text = device_text.from_bytes(data)
    devices = sorted(set(devices))
    if record := current.get("KILNJIT_RECORD"):
        record_writer.add_kernel(record, library, text.summary.name, symbol, devices)
    return on_demand.module_with(symbol, text, devices, current.without("KILNJIT_RECORD"))
