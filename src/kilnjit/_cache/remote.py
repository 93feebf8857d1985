"""The second tier, through fsspec: `<url>/<key>/<state of the headers>.kj2`, one file an entry.

A file is a line with its checksum and signature, a line of JSON, the binary and the PTX.
"""

from __future__ import annotations

import hashlib
import hmac
import inspect
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kilnjit._cache.store import Key
from kilnjit._formats import report as report_format
from kilnjit._recipe.artifact import Artifact
from kilnjit._system import log, threads
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings

SUFFIX = ".kj2"  # The format's version. A later format has another suffix, and so is never read.
DEFAULT_SECONDS = 10
MAX_STATES, MAX_BYTES = 64, 1 << 30  # Only so many of a key's newest entries are tried.

T = TypeVar("T")

_given_up: set[tuple[str, str]] = set()  # Each URL, with "read" or "write".


def _listed(files: Any, root: str, name: str) -> list[dict[str, Any]]:
    """The files in one folder. Where a bucket has no such folder, `ls` goes on to list all of its parent."""
    if "prefix" in inspect.signature(getattr(files, "_find", files.find)).parameters:
        return list(files.find(root, prefix=f"{name}/", detail=True).values())
    return list(files.ls(f"{root}/{name}", detail=True))


class Remote:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._url = settings, settings.get("KILNJIT_REMOTE")
        self._secret = os.fsencode(settings.get("KILNJIT_REMOTE_KEY"))
        self._seconds = settings.number("KILNJIT_REMOTE_TIMEOUT") or DEFAULT_SECONDS
        self._read_only = settings.switch("KILNJIT_REMOTE_READONLY")

    def entries(self, key: Key) -> Iterator[Artifact]:
        """The key's entries that are whole, and signed if they must be. Their headers are for the caller to check."""

        def listing(files: Any, root: str) -> list[str]:
            try:
                found = _listed(files, root, key.name)
            except FileNotFoundError:
                return []
            found.sort(
                key=lambda item: str(item.get("LastModified") or item.get("updated") or item.get("mtime")), reverse=True
            )
            return [
                item["name"] for item in found if item["name"].endswith(SUFFIX) and (item["size"] or 0) <= MAX_BYTES
            ]

        for name in (self._bounded("read", listing) or [])[:MAX_STATES]:
            if (data := self._bounded("read", lambda files, _: files.cat_file(name))) is None:  # noqa: B023
                return
            try:
                yield self._unpack(key, data)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                self._warn(f"has an entry for {key.label} that is refused: {error}")

    def offer(self, key: Key, artifact: Artifact) -> None:
        def upload(files: Any, root: str) -> None:
            path = f"{root}/{key.name}/{digest_of(artifact.inputs)}{SUFFIX}"
            # An object store shows a file only once it is whole. A folder needs a rename for that.
            is_folder = getattr(files, "local_file", False)
            draft = f"{path}.{os.urandom(4).hex()}" if is_folder else path
            if not getattr(files, "async_impl", False):
                files.makedirs(f"{root}/{key.name}", exist_ok=True)
            files.pipe_file(draft, self._pack(key, artifact))
            if is_folder:
                files.mv(draft, path)

        if not self._read_only and len(artifact.binary) <= MAX_BYTES // 2:
            self._bounded("write", upload)

    def _seals(self, key: Key, body: bytes) -> tuple[bytes, bytes]:
        """Both cover the key, so that no entry can pass for another."""
        checksum = hashlib.sha256(key.name.encode() + body).hexdigest().encode()
        signature = hmac.new(self._secret, checksum, "sha256").hexdigest() if self._secret else "unsigned"
        return checksum, signature.encode()

    def _pack(self, key: Key, artifact: Artifact) -> bytes:
        head = {
            "suffix": artifact.suffix,
            "size": len(artifact.binary),
            "report": report_format.to_json(artifact.report),
            "inputs": artifact.inputs,
        }
        body = b"".join([json.dumps(head).encode(), b"\n", artifact.binary, artifact.ptx or b""])
        return b" ".join(self._seals(key, body)) + b"\n" + body

    def _unpack(self, key: Key, data: bytes) -> Artifact:
        seals, _, body = data.partition(b"\n")
        (checksum, _, signature), expected = seals.partition(b" "), self._seals(key, body)
        if checksum != expected[0]:
            raise ValueError("it fails its checksum")
        if self._secret and not hmac.compare_digest(signature, expected[1]):
            raise ValueError("it is not signed with KILNJIT_REMOTE_KEY")
        line, _, rest = body.partition(b"\n")
        head = json.loads(line)
        state = {str(path): str(digest) for path, digest in dict(head["inputs"]).items()}
        if not re.fullmatch(r"\.[a-z]+", head["suffix"]) or any("\0" in path or not path for path in state):
            raise ValueError("it has a name that no entry can have")
        binary, ptx = rest[: head["size"]], rest[head["size"] :]
        return Artifact(binary, head["suffix"], report_format.from_json(head["report"]), state, key.links, ptx or None)

    def _bounded(self, purpose: str, work: Callable[[Any, str], T]) -> T | None:
        """One failure, or one wait that runs out, ends that use of the remote for this process."""
        if {(self._url, "read"), (self._url, purpose)} & _given_up:
            return None
        outcome: list[T | Exception] = []

        def run() -> None:
            try:
                # A listing that was remembered would hide what other machines have added since.
                outcome.append(work(*fsspec.core.url_to_fs(self._url.rstrip("/"), use_listings_cache=False)))
            except Exception as error:  # Each filesystem has its own.
                outcome.append(error)

        try:
            import fsspec

            fsspec.get_filesystem_class(fsspec.utils.get_protocol(self._url))  # Its import is no part of the wait.
        except (ImportError, ValueError) as error:
            outcome.append(
                ImportError(f"{error}. It needs pip install 'kilnjit[remote]', and s3fs or gcsfs for a bucket")
            )
        else:
            if not (thread := threads.start(run, "remote")):
                return None  # Python is shutting down, and a wait without a thread would have no limit.
            thread.join(self._seconds)
        result = outcome[0] if outcome else TimeoutError(f"no answer within {self._seconds} s")
        if not isinstance(result, Exception):
            return result
        _given_up.add((self._url, "read" if isinstance(result, TimeoutError) else purpose))
        self._warn(
            f"cannot be {'read' if purpose == 'read' else 'written'}, so this process goes on without that: {result}"
        )
        return None

    def _warn(self, text: str) -> None:
        log.warn_once(("remote", self._url), self._without_secrets(f"the remote cache {self._url} {text.rstrip('.')}."))

    def _without_secrets(self, text: str) -> str:
        named = [
            value for name, value in self._settings.env.items() if re.search("KEY|SECRET|TOKEN|PASS|CREDENTIAL", name)
        ]
        in_url = [part for pair in re.findall(r"//([^/]*?):?([^:]*)@", self._url) for part in pair]
        in_url += re.findall(r"[?&][^=&]*=([^&]+)", self._url)
        text = re.sub(r"(?<=//)[^ ]*@|\?\S+", "", text)
        for secret in sorted({*named, *in_url, *map(urllib.parse.unquote, in_url)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text
