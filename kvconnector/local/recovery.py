"""Keeps a tier usable when its folder is wiped, its files are damaged or another process replaces its store."""

import errno
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from kvconnector.backend import DeadlineExceeded
from kvconnector.base.errors import ConfigError
from kvconnector.local.blocks import Blocks, Clock
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import NO_ENTRIES, Entries
from kvconnector.local.folder import Folder
from kvconnector.local.index.database import Damaged
from kvconnector.memory.kernel import Int64s

_S = TypeVar("_S", Dram, Disk)
_T = TypeVar("_T")
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RecoveringStore(Generic[_S]):
    """Opens a `Dram` or a `Disk` store on demand, and replaces it with an empty one when it is damaged.

    `kind` is the store's class, which is given `size` and `options`. A `size` of 0 turns the tier off. `on_fault` is
    called with the kind of each fault and a message. A store's files close when the last call that uses them returns,
    so replacing the store does not wait for other threads.
    """

    def __init__(
        self, kind: type[_S], folder: Folder, size: int | None, on_fault: Callable[[str, str], None], **options: Any
    ) -> None:
        self.enabled = size != 0
        self.outage: str | None = None  # the last attempt's error, unless it only ran out of space or time
        self._kind: type[_S] = kind
        self._folder, self._size, self._on_fault = folder, size, on_fault
        self._options = options
        self._store: _S | None = None
        self._last_capacity: int | None = None
        self._lock = threading.Lock()

    @property
    def opened(self) -> _S | None:
        """The store that was last opened, or None. This does not check that its files still exist."""
        return self._store

    def open(self, remaining: Clock) -> None:
        """Open the store and record its capacity. Raises `ConfigError`; other faults are only counted."""
        if self.enabled:
            self._run_counting_faults(lambda store: store.commit_deferred(remaining), remaining)

    def attempt(self, work: Callable[[_S], _T], remaining: Clock) -> _T | None:
        """Return `work(store)`, or None if the tier is off or fails. A failure is passed to `on_fault`.

        If the store turns out to be damaged, it is replaced and `work` is called once more.
        """
        try:
            return self._run_counting_faults(work, remaining) if self.enabled else None
        except ConfigError as error:
            self.outage = str(error)
            self._on_fault("unavailable", self.outage)
            return None

    def find(self, blocks: Blocks, places: Int64s, remaining: Clock) -> Entries:
        """Return the entries of those of `places` that are stored. A tier that is off or fails has none."""
        found = self.attempt(lambda store: store.find(blocks, places, remaining), remaining) if len(places) else None
        return found or NO_ENTRIES

    def close(self) -> None:
        self.enabled, self._store = False, None

    def _run_counting_faults(self, work: Callable[[_S], _T], remaining: Clock) -> _T | None:
        began, allowed = time.monotonic(), remaining()
        try:
            try:
                result = self._run(work, remaining)
            except Damaged:
                result = self._run(work, remaining)  # this opens the empty store that replaces it
        except DeadlineExceeded as error:
            # The core's retries keep this error in a reference cycle. Its frames would keep the store open, and with it
            # the memory of a deleted arena.
            traceback.clear_frames(error.__traceback__)
            raise
        except OSError as error:
            used_its_time = allowed > 0 and time.monotonic() - began >= allowed
            if isinstance(error, TimeoutError) and not remaining() and not used_its_time:
                return None  # the call was ended early, as a withdrawn prefetch is, so the tier is not at fault
            kind = "full" if error.errno in _NO_SPACE else "timeout" if isinstance(error, TimeoutError) else ""
            message = f"the {self._folder.tier} tier in {str(self._folder.root)!r} failed: {error}"
            self.outage = None if kind else message
            self._on_fault(kind or "unavailable", message)
            return None
        self.outage = None
        return result

    def _run(self, work: Callable[[_S], _T], remaining: Clock) -> _T:
        store = self._current(remaining)
        try:
            return work(store)
        except OSError as error:
            if not isinstance(error, Damaged) and store.intact():
                raise
            self._discard(store, str(error))
            raise Damaged(str(error)) from None

    def _current(self, remaining: Clock) -> _S:
        if store := self._store:
            if store.intact():
                return store
            self._discard(store, "one of its files was deleted or cut")
        path = self._folder.store(self._kind.create, remaining)
        try:
            inherited = self._folder.kept_capacity() or self._last_capacity
            opened = self._kind(path, self._size, remaining, inherited=inherited, **self._options)
        except OSError as error:
            if not isinstance(error, Damaged | FileNotFoundError) and path.exists():
                raise
            self._restart(path, str(error))
            raise Damaged(str(error)) from None
        self._folder.keep_capacity(opened.capacity)
        self._last_capacity = opened.capacity
        with self._lock:
            store = self._store or opened
            self._store = store if self.enabled else None
        return store

    def _discard(self, store: _S, cause: str) -> None:
        with self._lock:
            if self._store is not store:
                return
            self._store = None
        self._restart(store.store, cause)

    def _restart(self, path: Path, cause: str) -> None:
        self._folder.discard(path)
        self._on_fault("damaged", f"the store in {str(self._folder.path)!r} starts again empty: {cause}")


def raise_if_all_down(*tiers: RecoveringStore[Any]) -> None:
    """Raise `OSError` if each of `tiers` is off or failed in its last attempt."""
    outages = [tier.outage for tier in tiers if tier.enabled]
    if all(outages):
        raise OSError("; ".join(filter(None, outages)) or "the store is closed")
