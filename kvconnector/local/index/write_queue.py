"""Puts the processes that wait for an index's write lock in order of arrival. SQLite's own lock has no queue.

A waiter's ticket is a lock on one byte of the store's folder, at an offset that is the time of its arrival. The kernel
drops it when the waiter dies. The queue only decides who tries next, so a fault in it cannot harm the index.
"""

import fcntl
import os
import struct
import time
import weakref
from pathlib import Path

_GET, _SET = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which a Python built against an old glibc does not name
_FLOCK = struct.Struct("hhqqi4x")


class WriteQueue:
    """One connection pool's place in the queue of the store in `folder`. One thread uses it at a time."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._ticket: int | None = None
        self._passed = 0  # tickets before this one belong to waiters that did not take their turn

    def ahead(self) -> int | None:
        """Return the ticket of some waiter whose turn comes first, or None if there is none."""
        end = self._ticket or time.monotonic_ns() + 1
        kind, start = self._control(_GET, fcntl.F_WRLCK, self._passed, max(1, end - self._passed))
        return None if kind == fcntl.F_UNLCK else start

    def join(self) -> None:
        if self._ticket is None:
            self._ticket = time.monotonic_ns()
            self._control(_SET, fcntl.F_RDLCK, self._ticket, 1)

    def pass_over(self, ticket: int) -> None:
        """Stop waiting for `ticket` and those before it, as its process seems to be stopped."""
        self._passed = ticket + 1

    def leave(self) -> None:
        if self._ticket is not None:
            self._control(_SET, fcntl.F_UNLCK, self._ticket, 1)
            self._ticket = None

    def _control(self, command: int, kind: int, start: int, length: int) -> tuple[int, int]:
        try:
            answer = fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except OSError:  # the file system has no such locks, so writers go in any order
            return fcntl.F_UNLCK, 0
        kind, _, start, _, _ = _FLOCK.unpack(answer)
        return kind, start
