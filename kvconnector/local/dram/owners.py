"""Tells whether the process that reserved slots or took a lease is still alive, by a file lock that it holds.

A pid would not do, because it can be reused. Nor would a timeout, because a paused writer may still resume.
"""

import os
import secrets
import weakref
from pathlib import Path

from kvconnector.base.file_lock import try_lock
from kvconnector.local.folder import open_private

_held: set[int] = set()


def _close_in_child() -> None:
    """Close the inherited lock files in a forked child, which would otherwise keep a dead parent's locks held."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)


class Owner:
    """This process's lock file in `store`. Create one, and call `is_alive`, only inside a write transaction."""

    def __init__(self, store: Path) -> None:
        self._store = store
        for path in store.glob("owner-*"):
            _is_locked(path)
        self.id = secrets.randbits(62)
        path = self._path(self.id)
        descriptor = open_private(path, os.O_CREAT | os.O_RDONLY)
        _held.add(descriptor)
        try_lock(descriptor)
        weakref.finalize(self, _release, os.getpid(), descriptor, path).atexit = False

    def is_alive(self, owner: int) -> bool:
        """Say whether the process with the id `owner` still holds its lock."""
        return _is_locked(self._path(owner))

    def _path(self, owner: int) -> Path:
        return self._store / f"owner-{owner:016x}"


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


def _release(pid: int, descriptor: int, path: Path) -> None:
    if pid == os.getpid():
        _held.discard(descriptor)
        os.close(descriptor)
        path.unlink(missing_ok=True)
