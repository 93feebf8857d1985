"""`ray_cluster.py HIDDEN FOLDER COMMAND...` runs a command beside a Ray cluster of two nodes that cannot see HIDDEN.

Run it in a network namespace of its own: then Ray has nothing but loopback to bind to or to reach.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import wait_for

ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 by an outward address.
_SET_FLAGS, _UP = 0x8914, 1


def start_node(name, role, hidden, folder):
    hide = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', hidden]
    options = ["--block", "--num-cpus=1", "--disable-usage-stats", "--object-store-memory=100000000"]
    env = {**os.environ, "NODE": name, "KILNJIT_CACHE_DIR": f"{folder}/{name}", "PYTHONUNBUFFERED": "1"}
    with (log := Path(folder, f"{name}.log")).open("w") as file:
        command = [*hide, Path(sys.executable).with_name("ray"), "start", *role, *options]
        node = subprocess.Popen(command, env=env, stdout=file, stderr=file)
    return node, log


def main(hidden, folder, *command):
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this network leads somewhere"
    fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    nodes = []
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:  # Its sockets need a short path.
        roles = {
            "head": ["--head", "--node-ip-address=127.0.0.2", "--include-dashboard=false", f"--temp-dir={short}"],
            "second": [f"--address={ADDRESS}", "--node-ip-address=127.0.0.3"],
        }
        try:
            for name, role in roles.items():
                node, log = start_node(name, role, hidden, folder)
                nodes.append(node)
                wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)  # noqa: B023
                assert node.poll() is None, log.read_text()
            return subprocess.run(command, timeout=200).returncode
        finally:
            for node in reversed(nodes):
                node.terminate()
                node.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
