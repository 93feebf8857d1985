"""The NVRTC worker process. This file is run as a script, and imports nothing from kilnjit.

NVRTC ignores signals, can crash, never frees its memory, and resolves paths against the working folder. A separate
process isolates those problems, can be killed, and keeps a precompiled header between compiles.

    worker.py LIBRARY IDLE_SECONDS

The worker reads requests from standard input. Requests and replies are marshalled dicts (see _system/workers.py):

    {"action": "describe"}
        replies with "version", "targets", "files" and "fixed_address".
    {"action": "compile", "unit": bytes, "headers": {name: text}, "options": [bytes], "fork": bool}
        replies with "status", "log", "cubin" and "ptx".

If LIBRARY cannot be loaded, the worker sends one reply with the key "error", and exits.
"""

import ctypes
import marshal
import os
import select
import sys

LENGTH_BYTES = 8
QUERY_PERSONALITY = 0xFFFFFFFF
ADDR_NO_RANDOMIZE = 0x40000
PCH_HEAP_BYTES = 2 << 30  # Reserves address space, not memory. The default of 256 MB is too little for all of CUTLASS.
# NVRTC silently treats the byte 0xFF as the end of an in-memory file. A file with that byte is replaced by this text.
UNREADABLE = b"#error NVRTC cannot read a source that contains the byte 0xFF. Save it as UTF-8.\n"


def load(path: str) -> tuple[ctypes.CDLL, dict[str, object]]:
    """Load NVRTC, and return it with the reply to a "describe" request."""
    nvrtc = ctypes.CDLL(path)
    major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    targets = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(targets)
    # NVRTC opens the builtins library by name, which fails in a pip wheel's folder. So load it first, by its path.
    builtins = f"{os.path.dirname(os.path.realpath(path))}/libnvrtc-builtins.so.{major.value}.{minor.value}"
    if os.path.exists(builtins):
        ctypes.CDLL(builtins)
    # Two workers can share a precompiled header only if both load NVRTC at the same address.
    is_fixed = ctypes.CDLL(None).personality(ctypes.c_ulong(QUERY_PERSONALITY)) & ADDR_NO_RANDOMIZE
    return nvrtc, {
        "version": [major.value, minor.value],
        "targets": list(targets),
        "files": [path, builtins],
        "fixed_address": ctypes.cast(nvrtc.nvrtcVersion, ctypes.c_void_p).value if is_fixed else None,
    }


def compile(nvrtc: ctypes.CDLL, unit: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> dict[str, object]:
    def strings(items: list[bytes]) -> object:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    heap_bytes = ctypes.c_size_t()
    if any(option.startswith((b"--create-pch", b"--use-pch")) for option in options):
        nvrtc.nvrtcGetPCHHeapSize(ctypes.byref(heap_bytes))
        if heap_bytes.value != PCH_HEAP_BYTES:  # Resizing moves the heap, which invalidates the precompiled header.
            nvrtc.nvrtcSetPCHHeapSize(ctypes.c_size_t(PCH_HEAP_BYTES))
    program = ctypes.c_void_p()
    contents = strings([UNREADABLE if b"\xff" in text else text for text in headers.values()])
    names = strings(list(headers))
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), unit, b"unit.cu", len(headers), contents, names)
    if status == 0:
        status = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    reply = {"status": status, "log": fetch("ProgramLog"), "cubin": fetch("CUBIN"), "ptx": fetch("PTX")}
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return reply


def exit_if_fork_fails() -> None:
    """Wait for the forked child. If it fails, exit in the same way, so that kilnjit sees its status or signal."""
    _, wait_status = os.wait()
    status = os.waitstatus_to_exitcode(wait_status)
    if status < 0:
        os.kill(os.getpid(), -status)
    if status != 0:
        sys.exit(status)


def main() -> None:
    library = sys.argv[1]
    idle_seconds = float(sys.argv[2])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Keep what the library prints out of the replies.

    def send(reply: object) -> None:
        data = marshal.dumps(reply)  # type: ignore[arg-type]
        replies.write(len(data).to_bytes(LENGTH_BYTES) + data)
        replies.flush()

    try:
        nvrtc, description = load(library)
    except (OSError, AttributeError) as error:
        send({"error": str(error)})
        return
    while True:
        readable, _, _ = select.select([0], [], [], idle_seconds)
        if not readable:
            break
        try:
            request = marshal.load(sys.stdin.buffer)
        except EOFError:
            break
        if request["action"] == "describe":
            send(description)
            continue
        arguments = request["unit"], request["headers"], request["options"]
        # A failed compile in a forked child cannot corrupt the worker. The child has the same addresses as the worker,
        # so the precompiled header stays valid.
        if not request["fork"]:
            send(compile(nvrtc, *arguments))
        elif os.fork() == 0:
            send(compile(nvrtc, *arguments))
            os._exit(0)
        else:
            exit_if_fork_fails()
    import shutil  # Importing it at the top would delay the first compile.

    shutil.rmtree(os.getcwd(), ignore_errors=True)


if __name__ == "__main__":
    main()
