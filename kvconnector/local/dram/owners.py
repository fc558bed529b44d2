"""Tells whether the process that reserved slots or took a lease is still alive, by a file lock that it holds.

A pid would not do, because it can be reused. Nor would a timeout, because a paused writer may still resume.
"""

import fcntl
import os
import secrets
import weakref
from pathlib import Path

from kvconnector.base.file_lock import try_lock
from kvconnector.base.private_folder import open_private

_held: set[int] = set()


def _close_in_child() -> None:
    """Close the inherited lock files in a forked child, which would otherwise keep a dead parent's locks held."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)


class LockFile:
    """An `flock` on the file at `path`, which ends with this process. A `temporary` file goes with this object."""

    def __init__(self, path: Path, *, temporary: bool = False) -> None:
        self._descriptor = open_private(path, os.O_CREAT | os.O_RDONLY)
        _held.add(self._descriptor)
        weakref.finalize(self, _release, os.getpid(), self._descriptor, path if temporary else None).atexit = False

    def acquire(self) -> bool:
        """Take the lock if it is free, and say whether this object now holds it."""
        return try_lock(self._descriptor)

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def exists(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0


class Owner:
    """This process's lock file in `store`. Create one, and call `is_alive`, only inside a write transaction."""

    def __init__(self, store: Path) -> None:
        self._store = store
        for path in store.glob("owner-*"):
            _is_locked(path)
        self.id = 1 + secrets.randbits(62)
        self.lock = LockFile(_path(store, self.id), temporary=True)
        self.lock.acquire()

    def is_alive(self, owner: int) -> bool:
        """Say whether the process with the id `owner` still holds its lock."""
        return is_alive(self._store, owner)


def is_alive(store: Path, owner: int) -> bool:
    return _is_locked(_path(store, owner))


def _path(store: Path, owner: int) -> Path:
    return store / f"owner-{owner:016x}"


def _is_locked(path: Path) -> bool:
    """Say whether any process holds the lock on `path`. If none does, the file is deleted."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        if not try_lock(descriptor):
            return True
        path.unlink(missing_ok=True)
        return False
    finally:
        os.close(descriptor)


def _release(pid: int, descriptor: int, path: Path | None) -> None:
    if pid == os.getpid():
        _held.discard(descriptor)
        os.close(descriptor)
        if path:
            path.unlink(missing_ok=True)
