"""Reads and writes the remote cache at the URL in KILNJIT_REMOTE, through fsspec.

Each entry is one file, `<url>/<key>/<digest of its inputs>.kj2`. The file has a line with its checksum and signature,
then a line of JSON, then the binary and the PTX.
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
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import report as report_format
from kilnjit._system import log, threads, trust
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings

SUFFIX = ".kj2"  # Includes the format version, so that files in other formats are never read.
DEFAULT_SECONDS = 10
MAX_ENTRIES = 64  # Only this many of a key's newest entries are tried.
MAX_BYTES = 1 << 30

_SECRET_VARIABLE = "KEY|SECRET|TOKEN|PASS|CREDENTIAL"
_USER_AND_PASSWORD = r"//([^/]*?):?([^:]*)@"  # Captures "me" and "pw" in "ftp://me:pw@host".
_QUERY_VALUE = r"[?&][^=&]*=([^&]+)"  # Captures "abc" in "?token=abc".
_LOGIN_OR_QUERY = r"(?<=//)[^ ]*@|\?\S+"  # Matches "me:pw@" and "?token=abc" in a URL.
_MIN_SECRET_LENGTH = 4  # Shorter values would match ordinary parts of a message.

T = TypeVar("T")

# The (URL, "read" or "write") pairs that have failed. This process does not try them again.
_given_up: set[tuple[str, str]] = set()


class Remote:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._url = settings.get("KILNJIT_REMOTE")
        self._secret = os.fsencode(settings.get("KILNJIT_REMOTE_KEY"))
        self._seconds = settings.number("KILNJIT_REMOTE_TIMEOUT") or DEFAULT_SECONDS
        self._read_only = settings.switch("KILNJIT_REMOTE_READONLY")

    def entries(self, key: Key) -> Iterator[Artifact]:
        """Yield the key's intact entries (signed, if a secret is set). The caller must check their input files."""
        paths = self._attempt("read", self._list, key) or []
        for path in paths[:MAX_ENTRIES]:
            data = self._attempt("read", self._download, key, path)
            if data is None:
                return
            try:
                yield self._unpack(key, data)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                self._warn(f"has an entry for {key.label} that is refused: {error}")

    def offer(self, key: Key, artifact: Artifact) -> None:
        if not self._read_only and len(artifact.binary) <= MAX_BYTES // 2:
            self._attempt("write", self._upload, key, artifact)

    def _list(self, filesystem: Any, root: str, key: Key) -> list[str]:
        """Return the paths of the key's entries, newest first, skipping oversized files."""
        self._check_private(key.name)
        find = getattr(filesystem, "_find", filesystem.find)
        try:
            # Prefer `find`: if a bucket lacks the folder, `ls` lists the whole parent folder, which is slow.
            if "prefix" in inspect.signature(find).parameters:
                files = filesystem.find(root, prefix=f"{key.name}/", detail=True).values()
            else:
                files = filesystem.ls(f"{root}/{key.name}", detail=True)
        except FileNotFoundError:
            return []
        files = sorted(files, key=_modification_time, reverse=True)
        return [file["name"] for file in files if file["name"].endswith(SUFFIX) and (file["size"] or 0) <= MAX_BYTES]

    def _download(self, filesystem: Any, root: str, key: Key, path: str) -> bytes:
        data: bytes = filesystem.cat_file(path)
        # Check again, because another user may have created one of the folders after the check in `_list`.
        self._check_private(key.name, os.path.basename(path))
        return data

    def _upload(self, filesystem: Any, root: str, key: Key, artifact: Artifact) -> None:
        self._check_private(key.name)
        path = f"{root}/{key.name}/{digest_of(artifact.inputs)}{SUFFIX}"
        # Uploads to an object store are atomic. In a local folder, write a draft and rename it.
        is_folder = getattr(filesystem, "local_file", False)
        draft = f"{path}.{os.urandom(4).hex()}" if is_folder else path
        if not getattr(filesystem, "async_impl", False):
            filesystem.makedirs(f"{root}/{key.name}", exist_ok=True)
        filesystem.pipe_file(draft, self._pack(key, artifact))
        if is_folder:
            filesystem.mv(draft, path)

    def _check_private(self, *names: str) -> None:
        """For a file:// cache without a signing secret, raise if others can write to any level of `<url>/<names>`."""
        import fsspec

        url = self._url.rpartition("::")[2]  # In a chain such as simplecache::file:///x, the last part is the storage.
        if self._secret or fsspec.utils.get_protocol(url) not in ("file", "local"):
            return
        _, root = fsspec.core.url_to_fs(url)
        for depth in range(len(names) + 1):
            if problem := trust.why_not_private(os.path.join(root, *names[:depth]), trusts_superuser=True):
                raise PermissionError(f"{problem}. A remote folder that others can write needs KILNJIT_REMOTE_KEY")

    def _checksum_and_signature(self, key: Key, body: bytes) -> tuple[bytes, bytes]:
        """Return an entry's checksum and signature. Both cover the key, so an entry is invalid under any other key."""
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
        return b" ".join(self._checksum_and_signature(key, body)) + b"\n" + body

    def _unpack(self, key: Key, data: bytes) -> Artifact:
        first_line, _, body = data.partition(b"\n")
        checksum, _, signature = first_line.partition(b" ")
        expected_checksum, expected_signature = self._checksum_and_signature(key, body)
        if checksum != expected_checksum:
            raise ValueError("it fails its checksum")
        if self._secret and not hmac.compare_digest(signature, expected_signature):
            raise ValueError("it is not signed with KILNJIT_REMOTE_KEY")
        json_line, _, payload = body.partition(b"\n")
        head = json.loads(json_line)
        inputs = {str(path): str(state) for path, state in dict(head["inputs"]).items()}
        has_bad_path = any("\0" in path or not path for path in inputs)
        if not re.fullmatch(r"\.[a-z]+", head["suffix"]) or has_bad_path:
            raise ValueError("it has an invalid file suffix or input path")
        binary = payload[: head["size"]]
        ptx = payload[head["size"] :]
        return Artifact(binary, head["suffix"], report_format.from_json(head["report"]), inputs, key.links, ptx or None)

    def _attempt(self, access: str, work: Callable[..., T], *arguments: object) -> T | None:
        """Call `work(filesystem, root, *arguments)` with a time limit. Return None if it fails.

        `access` is "read" or "write". After a failed write, this process stops writing to the remote cache. After a
        failed read or any timeout, the process stops using the remote cache altogether.
        """
        if (self._url, "read") in _given_up or (self._url, access) in _given_up:
            return None
        outcome: list[T | Exception] = []

        def run() -> None:
            try:
                # A cached listing would hide what other machines have added since.
                filesystem, root = fsspec.core.url_to_fs(self._url.rstrip("/"), use_listings_cache=False)
                outcome.append(work(filesystem, root, *arguments))
            except Exception as error:  # Each filesystem raises its own kinds of error.
                outcome.append(error)

        try:
            import fsspec

            # Import the filesystem's module first, so that the import does not count against the time limit.
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(self._url))
        except (ImportError, ValueError) as error:
            advice = "Run pip install 'kilnjit[remote]'. For a bucket, also install s3fs or gcsfs"
            outcome.append(ImportError(f"{error}. {advice}"))
        else:
            thread = threads.start(run, "remote")
            if not thread:
                return None  # Python is shutting down. Without a thread, the time limit cannot be enforced.
            thread.join(self._seconds)
        result = outcome[0] if outcome else TimeoutError(f"no answer within {self._seconds} s")
        if not isinstance(result, Exception):
            return result
        _given_up.add((self._url, "read" if isinstance(result, TimeoutError) else access))
        verb = "read" if access == "read" else "written"
        self._warn(f"cannot be {verb}, so this process stops trying: {result}")
        return None

    def _warn(self, text: str) -> None:
        log.warn_once(("remote", self._url), self._without_secrets(f"the remote cache {self._url} {text.rstrip('.')}."))

    def _without_secrets(self, text: str) -> str:
        in_variables = [value for name, value in self._settings.env.items() if re.search(_SECRET_VARIABLE, name)]
        in_url = re.findall(_QUERY_VALUE, self._url)
        for user, password in re.findall(_USER_AND_PASSWORD, self._url):
            in_url += [user, password]
        secrets = {*in_variables, *in_url, *map(urllib.parse.unquote, in_url)}
        text = re.sub(_LOGIN_OR_QUERY, "", text)
        # The longest goes first, since one secret may contain another.
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
        return text


def _modification_time(file: dict[str, Any]) -> str:
    """Return the modification time as sortable text. S3, Google Cloud Storage and local files name it differently."""
    return str(file.get("LastModified") or file.get("updated") or file.get("mtime"))
