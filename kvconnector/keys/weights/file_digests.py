"""Digests of large weight files, computed once for a host and remembered until the file changes."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import stat
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvconnector.base import mounts
from kvconnector.base.errors import ConfigError
from kvconnector.base.file_lock import try_lock
from kvconnector.base.private_folder import Audience, open_private
from kvconnector.base.threads import in_background
from kvconnector.telemetry.logs import printable

_READ_BYTES = 16 << 20  # large, since beside a busy engine thread each read waits 5 ms for the GIL
_SHA256 = re.compile(r"[0-9a-f]{64}")
_SLOWEST_READ = 20e6  # bytes a second; a process that takes longer than this implies is taken to be stopped
_LEAST_PATIENCE = 60.0
_EARLIEST_REAL_TIME = 10**18  # nanoseconds, in 2001; read-only images give every file a fixed time before it


@dataclass(frozen=True)
class WeightFile:
    """A file's path and status at one moment. A write changes its ctime, which no program can set back."""

    path: Path
    size: int
    device: int
    inode: int
    mtime: int
    ctime: int

    @classmethod
    def at(cls, path: Path) -> WeightFile:
        with reading(path):
            seen = path.stat()
            if not stat.S_ISREG(seen.st_mode):
                raise ValueError("it is not a regular file")
        return cls(path, seen.st_size, seen.st_dev, seen.st_ino, seen.st_mtime_ns, seen.st_ctime_ns)

    def check_unchanged(self) -> None:
        if WeightFile.at(self.path) != self:
            raise ConfigError(f"{str(self.path)!r} changed while its digest was computed: start the engine again")

    def is_on_tmpfs(self) -> bool:
        """Say whether the file is on a tmpfs, where a write through a memory mapping changes no timestamp."""
        device = f"{os.major(self.device)}:{os.minor(self.device)}"
        return any((mount.device, mount.kind) == (device, "tmpfs") for mount in mounts.listed())

    def hub_digest(self) -> bytes | None:
        """Return the SHA-256 by which the Hub's cache names this file, unless it was modified after its download."""
        with suppress(OSError):
            # One link only: the blob may itself be a link into a shared store, which names it by another hash.
            target = self.path.readlink()
            blob = (self.path.parent / target).parent.resolve() / target.name
            if blob.parent.name != "blobs" or not _SHA256.fullmatch(blob.name):
                return None
            # The Hub's client links to a blob once it is whole. Later revisions add links, so the oldest one counts.
            links = [snapshot / self.path.name for snapshot in (blob.parent.parent / "snapshots").iterdir()]
            made = [link.lstat() for link in links if link.is_symlink() and link.readlink().name == blob.name]
            if made and all(self.mtime <= link.st_mtime_ns and self.ctime <= link.st_ctime_ns for link in made):
                return bytes.fromhex(blob.name)
        return None


@contextmanager
def reading(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn the errors of reading a weight file into a `ConfigError` that names it."""
    errors: tuple[type[Exception], ...] = (OSError, ValueError, *also)
    try:
        yield
    except errors as error:
        raise ConfigError(f"the weights in {str(path)!r} cannot be read: {printable(error)}") from None


def sha256(path: Path) -> list[bytes]:
    """Return the digest of a file's bytes, which is the one that the Hub has for it, as a list of one."""
    digest = hashlib.sha256()
    with reading(path), path.open("rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(_READ_BYTES, os.fstat(file.fileno()).st_size)))
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return [digest.digest()]


@dataclass(frozen=True)
class Task:
    """One file, and the function that digests it. The function's name is part of what is remembered."""

    file: WeightFile
    method: Callable[[Path], list[bytes]]

    @property
    def key(self) -> str:
        file = self.file
        facts = [self.method.__name__, os.path.realpath(file.path), file.size, file.device, file.inode]
        return hashlib.sha256(json.dumps([*facts, file.mtime, file.ctime]).encode()).hexdigest()

    def run(self) -> list[bytes]:
        digests = self.method(self.file.path)
        self.file.check_unchanged()
        return digests


class Remembered:
    """The digests that this host's processes have computed. Each is a small file in the first usable of `roots`."""

    def __init__(self, roots: Sequence[Path], audience: Audience) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close).atexit = False
        self._folder = next(filter(None, (_enter(root, audience, stack) for root in roots)), None)
        self._audience = audience
        self._asked_at = time.time_ns()

    def get(self, task: Task) -> list[bytes] | None:
        """Return a task's result if it is known without reading the file."""
        if task.method is sha256 and (digest := task.file.hub_digest()):
            return [digest]
        if self._folder is None:
            return None
        with suppress(OSError):
            # If a file can change without a new timestamp, trust only a digest that is being computed at the same time.
            if (seen := (self._folder / task.key).lstat()).st_mtime_ns < self._asked_at and task.file.is_on_tmpfs():
                return None
            if self._audience.group is None and seen.st_uid != self._audience.user:
                return None
            record = (self._folder / task.key).read_bytes()
            digests, seal = record[:-32], record[-32:]
            if seal == _seal(task, digests):  # else it is being written, or is damaged
                return [digests[first : first + 32] for first in range(0, len(digests), 32)]
        return None

    def compute(self, tasks: Sequence[Task], threads: int) -> list[list[bytes]]:
        """Return each task's result, reading only the files that no other process has read or is reading."""
        results: dict[Task, list[bytes]] = {}
        largest_first = sorted(tasks, key=lambda task: -task.file.size)
        # The first round passes over files that another process is reading, so that the processes share the work.
        for patient in (False, True):
            waiting = iter([task for task in largest_first if task not in results])

            def work(waiting: Iterator[Task] = waiting, patient: bool = patient) -> None:
                for task in waiting:
                    if (digests := self._compute(task, patient)) is not None:
                        results[task] = digests

            # Daemon threads, unlike a ThreadPoolExecutor's, let the process exit in the middle.
            for worker in [in_background("digest", work) for _ in range(min(threads, len(tasks) - len(results)))]:
                worker.result()
        return [results[task] for task in tasks]

    def _compute(self, task: Task, patient: bool) -> list[bytes] | None:
        if (known := self.get(task)) is not None:
            return known
        _make_changes_visible(task.file)
        descriptor = self._open(task)
        if descriptor is None:
            return task.run()
        try:
            deadline = time.monotonic() + _LEAST_PATIENCE + task.file.size / _SLOWEST_READ
            with suppress(OSError):  # a file system without locks
                while not try_lock(descriptor) and time.monotonic() < deadline:
                    if not patient:
                        return None
                    time.sleep(0.05)
            if (digests := self.get(task)) is None:
                joined = b"".join(digests := task.run())
                with suppress(OSError):
                    os.ftruncate(descriptor, os.pwrite(descriptor, joined + _seal(task, joined), 0))
            return digests
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
            os.close(descriptor)

    def _open(self, task: Task) -> int | None:
        with suppress(OSError):
            if self._folder and task.file.ctime > _EARLIEST_REAL_TIME:
                return open_private(self._folder / task.key, os.O_RDWR | os.O_CREAT)
        return None


def _seal(task: Task, digests: bytes) -> bytes:
    return hashlib.sha256(task.key.encode() + digests).digest()


def _enter(root: Path, audience: Audience, stack: ExitStack) -> Path | None:
    """Return the digests' folder in `root`, if no stranger can write to it: a planted one gives another model's KV."""
    with suppress(OSError):
        if os.path.exists(folder := audience.locate(root, "digests")) and folder.stat().st_mode & stat.S_IWOTH:
            return None
        inside = stack.enter_context(audience.entered(audience.claim(root, "digests")))
        return inside if os.access(inside, os.W_OK, effective_ids=True) else None
    return None


def _make_changes_visible(file: WeightFile) -> None:
    """Make sure that the next write to the file changes its ctime."""
    with suppress(OSError), file.path.open("rb") as opened:
        os.fdatasync(opened.fileno())  # a write through a mapping is noticed only on a clean page
    # Nor is one noticed within the same tick of the file system's clock.
    tick = 0.02 if file.ctime % 10**9 else 2.0
    time.sleep(max(0.0, min(tick, file.ctime / 1e9 + tick - time.time())))
