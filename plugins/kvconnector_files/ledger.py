"""Keeps the numbers that all writers share in the name of one empty file.

Renaming a file fails if another host has renamed it first. So a rename is a compare-and-swap, and needs no lock that a
stopped process could hold.
"""

import itertools
import os
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvconnector_files.errors import GONE, ignoring
from kvconnector_files.store import Store, names_in

_FOLDER = "ledger"
_LONGEST_PAUSE = 0.05  # seconds


class State(NamedTuple):
    """The ledger's numbers. Sizes are in bytes."""

    version: int = 0  # of two names that a listing gives during a rename, the newer has the higher
    limit: int = 0  # 0 until a process with KVC_FILES_SIZE has saved
    used: int = 0  # by packs and drafts, and reserved for more
    added: int = 0  # the sum of all reservations ever made
    epoch: int = 0  # changes when a scan lowers `used`, which voids the room that processes hold or have yet to return
    scan: int = 0  # the id of the last complete scan, or 0 while `used` is unknown
    added_at_scan: int = 0
    packs: int = 0  # how many that scan found
    cursor: int = 0  # how far its eviction list has been worked through
    heartbeat: int = 0  # rises while a scan is running, and is otherwise 0

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


_NAME = re.compile("-".join(["(0|[1-9][0-9]*)"] * len(State._fields)))


@contextmanager
def held(lock: threading.Lock, deadline: float) -> Iterator[None]:
    """Hold a lock of this process, whose last holder may be stuck in the file system."""
    if not lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
        raise TimeoutError("the file system has not answered an earlier call")
    try:
        yield
    finally:
        lock.release()


class Ledger:
    """Reads and changes the state. `last` is the one that this process saw last. Deadlines are `time.monotonic`'s."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self.last = State()

    def peek(self, root: int) -> State | None:
        """Return the present state, or None if the ledger is missing or the listing missed it during a rename."""
        if not (matches := list(filter(None, map(_NAME.fullmatch, names_in(root, _FOLDER))))):
            return None
        self.last = state = max(State(*map(int, match.groups())) for match in matches)
        return state

    def read(self, root: int, deadline: float) -> State:
        """Return the present state. A ledger that is missing is made anew."""
        for attempt in _attempts(deadline):
            if state := self.peek(root):
                return state
            self._store.make_folder(root, _FOLDER, holding=State(epoch=secrets.randbits(32)).name)
            time.sleep(min(attempt / 1000, _LONGEST_PAUSE))
        raise TimeoutError(f"{str(self._store.path / _FOLDER)!r} holds no ledger: if this goes on, delete that folder")

    def update(self, root: int, change: Callable[[State], State | None], deadline: float) -> tuple[State, State] | None:
        """Apply `change` in one step, and return the states before and after, or None if it declines."""
        with held(self._lock, deadline):
            state, read_at = self.last, None
            for _ in _attempts(deadline):
                if new := change(state):
                    new = new._replace(version=state.version + 1)
                    with ignoring(*GONE):
                        os.rename(f"{_FOLDER}/{state.name}", f"{_FOLDER}/{new.name}", src_dir_fd=root, dst_dir_fd=root)
                        self.last = new
                        return state, new
                elif read_at is not None:
                    return None
                if read_at is not None:  # others are at it too
                    time.sleep(random.uniform(0, min(_LONGEST_PAUSE, 4 * (time.monotonic() - read_at))))
                read_at, state = time.monotonic(), self.read(root, deadline)
        raise TimeoutError("the ledger of the store's size could not be changed in time")


def _attempts(deadline: float) -> Iterator[int]:
    """Count until the deadline, and at least to two, as the first attempt may only find out what to try."""
    return itertools.takewhile(lambda attempt: attempt < 2 or time.monotonic() < deadline, itertools.count())
