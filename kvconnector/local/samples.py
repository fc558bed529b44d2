"""Keeps a sample of each scope's latest requests in files beside the DRAM store, for `kvconnector stats`.

The files are apart from the index, so that they cost no transaction, and damage to them costs only the estimate.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvconnector.backend import Request, Scope
from kvconnector.base.private_folder import open_private, publish
from kvconnector.local.folder import Folder
from kvconnector.recording import sample
from kvconnector.recording.sample import Flag

_FILE_BYTES = 2 << 20  # each scope has a current file and the one before it
_FREE_SHARE = 64  # a file also takes at most 1 / this of the volume's free space
_LEAST_BYTES = 16 << 10
_MOST_FILES = 64
_MOST_REQUESTS = 4096  # that are remembered, so that their later calls are known as theirs
_RETRY_SECONDS = 10.0


class _Progress(NamedTuple):
    was_load: bool
    blocks: int
    checkpoints: int  # that have been written


class Sampler:
    """Appends each request that is loaded or saved to its scope's file. Raises nothing, and threads may share it."""

    def __init__(self, folder: Callable[[], Folder], eviction: str) -> None:
        self._folder, self._flags = folder, Flag.LRU if eviction == "lru" else 0
        self._lock = threading.Lock()
        self._requests: dict[tuple[bytes, bytes], _Progress] = {}
        self._files: dict[bytes, tuple[int, int]] = {}  # by scope: a descriptor, and the size at which it is full
        self._retry_at, self._writer = 0.0, secrets.randbits(16)

    def note(self, request: Request, is_load: bool) -> None:
        """Record the chain of a load or a save, or what it adds to an earlier call of the same engine request."""
        if request.transient or request.first_block or request.layout.window or not (prompt := request.prompt_key):
            return
        name, keys, start = (request.scope, prompt), request.keys, request.start
        blocks = len(keys)
        with self._lock:
            last = self._requests.pop(name, None)
            if last and is_load:
                last = last if last.was_load and start >= last.blocks else None
            elif last and not last.was_load and start < min(last.blocks, request.prompt_blocks):
                last = None
            written = last.checkpoints if last else 0
            if not last or (blocks >= request.prompt_blocks and sample.checkpoints_in(blocks) > written):
                flags = self._flags | (Flag.CONTINUES if last else 0) | (0 if request.whole_chain else Flag.HASHED)
                self._append(request, sample.record(self._writer, prompt, request.prompt_blocks, flags, keys, written))
                written = sample.checkpoints_in(blocks)
            self._requests[name] = _Progress(is_load, blocks, written)
            if len(self._requests) > _MOST_REQUESTS:
                del self._requests[next(iter(self._requests))]

    def close(self) -> None:
        with self._lock:
            self._retry_at = float("inf")
            while self._files:
                os.close(self._files.popitem()[1][0])

    def _append(self, request: Request, record: bytes) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            if file := self._files.get(request.scope):
                seen = os.fstat(file[0])
                if not seen.st_nlink or seen.st_size >= file[1]:
                    os.close(self._files.pop(request.scope)[0])
            if request.scope not in self._files:
                if len(self._files) >= _MOST_FILES:
                    os.close(self._files.pop(next(iter(self._files)))[0])
                self._files[request.scope] = self._open(request)
            os.write(self._files[request.scope][0], record)
        except OSError:  # the store reports a full or missing volume itself
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _open(self, request: Request) -> tuple[int, int]:
        with self._folder().entered() as inside:
            path, room = inside / f"requests-{request.scope[:8].hex()}", os.statvfs(inside)
            most = max(_LEAST_BYTES, min(_FILE_BYTES, room.f_bavail * room.f_frsize // _FREE_SHARE))
            with suppress(FileNotFoundError):
                if path.lstat().st_size >= most:
                    path.rename(path.with_suffix(".old"))
            if not path.exists():
                for oldest in sorted(inside.glob("requests-*"), key=os.path.getmtime, reverse=True)[_MOST_FILES - 1 :]:
                    oldest.unlink(missing_ok=True)
                publish(path, f"{request.description}\n".encode())
            return open_private(path, os.O_WRONLY | os.O_APPEND), most


def read(folder: Folder) -> dict[Scope, list[bytes]]:
    """Return the records in each of a scope's files, the older file first."""
    found: dict[Scope, list[bytes]] = {}
    with suppress(OSError), folder.entered() as inside:
        for path in sorted(inside.glob("requests-*"), reverse=True):
            scope, records = _contents(path)
            if scope:
                found.setdefault(scope, []).append(records)
    return found


def remove(folder: Folder, is_chosen: Callable[[Scope], bool]) -> None:
    """Delete the samples of the chosen scopes, and any whose scope cannot be read."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), folder.entered() as inside:
        for path in list(inside.glob("requests-*")):
            if (scope := _contents(path)[0]) is None or is_chosen(scope):
                path.unlink(missing_ok=True)


def _contents(path: Path) -> tuple[Scope | None, bytes]:
    with suppress(OSError, ValueError), open(path, "rb", opener=open_private) as file:
        description, _, records = file.read(2 * _FILE_BYTES).partition(b"\n")
        return Scope.from_description(description.decode()), records
    return None, b""
