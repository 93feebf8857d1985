"""The NVRTC worker: a program that runs by its path, and imports nothing of kilnjit.

NVRTC ignores signals, can crash, never returns its memory, and resolves paths against the working folder. In a
process of its own it can be killed, and it keeps its precompiled header between compiles.

    worker.py LIBRARY IDLE_SECONDS, with marshalled requests on standard input and replies on standard output.
"""

import _thread
import ctypes
import marshal
import os
import select
import sys

SIGKILL = 9
PCH_HEAP_BYTES = 2 << 30  # Only reserved. The default of 256 MB is too little for all of CUTLASS.


def load(path: str) -> tuple[ctypes.CDLL, dict[str, object]]:
    nvrtc = ctypes.CDLL(path)
    major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    targets = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(targets)
    # NVRTC opens this by name, and a wheel's folder is on no search path.
    builtins = f"{os.path.dirname(os.path.realpath(path))}/libnvrtc-builtins.so.{major.value}.{minor.value}"
    if os.path.exists(builtins):
        ctypes.CDLL(builtins)
    return nvrtc, {"version": [major.value, minor.value], "targets": list(targets), "files": [path, builtins]}


def compile(nvrtc: ctypes.CDLL, unit: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> dict[str, object]:
    def strings(items: list[bytes]) -> object:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    if any(option.startswith(b"--create-pch") for option in options):
        nvrtc.nvrtcSetPCHHeapSize(ctypes.c_size_t(PCH_HEAP_BYTES))
    program = ctypes.c_void_p()
    contents, names = strings([*headers.values()]), strings([*headers])
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), unit, b"unit.cu", len(headers), contents, names)
    status = status or nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    reply = {"status": status, "log": fetch("ProgramLog"), "cubin": fetch("CUBIN"), "ptx": fetch("PTX")}
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return reply


def remove_folder() -> None:
    import shutil

    shutil.rmtree(os.getcwd(), ignore_errors=True)


def exit_with_parent() -> None:
    """A killed parent cannot end a compile that is under way, but its end of the pipe closes."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    remove_folder()
    os.killpg(0, SIGKILL)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the library prints must not get among the replies.

    def send(reply: object) -> None:
        marshal.dump(reply, replies)  # type: ignore[arg-type]
        replies.flush()

    try:
        nvrtc, description = load(sys.argv[1])
    except (OSError, AttributeError) as error:
        return send({"error": str(error)})
    _thread.start_new_thread(exit_with_parent, ())
    while select.select([0], [], [], float(sys.argv[2]))[0]:
        try:
            request = marshal.load(sys.stdin.buffer)
        except EOFError:
            break
        if not request:
            send(description)
        elif not request[0]:
            send(compile(nvrtc, *request[1:]))
        # A precompiled header works only at the addresses where it was made, which a fork has too.
        elif os.fork() == 0:
            send(compile(nvrtc, *request[1:]))
            os._exit(0)
        elif status := os.waitstatus_to_exitcode(os.wait()[1]):
            if status < 0:
                os.kill(os.getpid(), -status)
            sys.exit(status)
    remove_folder()


if __name__ == "__main__":
    main()
