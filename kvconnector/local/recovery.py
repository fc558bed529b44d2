"""Keeps a tier usable when its folder is wiped, its files are damaged or another process replaces its store."""

import errno
import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from kvconnector.backend import DeadlineExceeded
from kvconnector.base import units
from kvconnector.base.errors import ConfigError
from kvconnector.local import capacity, placement
from kvconnector.local.blocks import Blocks, Clock
from kvconnector.local.capacity import Wish
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import NO_ENTRIES, Entries
from kvconnector.local.folder import Folder
from kvconnector.local.index.database import Damaged
from kvconnector.memory.kernel import Int64s
from kvconnector.telemetry.logs import logger, printable

_S = TypeVar("_S", Dram, Disk)
_T = TypeVar("_T")
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RecoveringStore(Generic[_S]):
    """Opens a `Dram` or a `Disk` store on demand, and replaces it with an empty one when it is damaged.

    `kind` is the store's class, which is given `wish` and `options`. A size of 0 turns the tier off. `on_fault` is
    called with the kind of each fault and a message. A store's files close when the last call that uses them returns,
    so replacing the store does not wait for other threads.
    """

    def __init__(
        self, kind: type[_S], folder: Folder, wish: Wish, on_fault: Callable[[str, str], None], **options: Any
    ) -> None:
        self.enabled = wish.size != 0
        self.folder = folder
        self.given_up: str | None = None  # why the tier is off although the settings ask for it
        self.outage: str | None = None  # the last attempt's error, unless it only ran out of space or time
        self._kind: type[_S] = kind
        self._wish, self._on_fault = wish, on_fault
        self._options = options
        self._store: _S | None = None
        self._last_capacity: int | None = None
        self._lock = threading.Lock()

    @property
    def opened(self) -> _S | None:
        """The store that was last opened, or None. This does not check that its files still exist."""
        return self._store

    def open(self, remaining: Clock) -> None:
        """Open the store and record its capacity, or give the tier up if it has no usable folder.

        Raises `ConfigError`. Other faults are only counted.
        """
        if not self.enabled:
            return
        with suppress(OSError):  # opening the store meets it again
            self.given_up = self._obstacle()
        if self.given_up:
            self.enabled = False
            return
        self._run_counting_faults(lambda store: store.commit_deferred(remaining), remaining)
        with suppress(OSError):
            for drawback in placement.drawbacks(self.folder, None if self._wish.size else self._last_capacity):
                logger.warning("%s", printable(drawback))

    def describe(self) -> str:
        if not self.enabled:
            return f"no {self.folder.tier} tier"
        size = units.size(self._last_capacity) if self._last_capacity else "not open yet"
        return f"{self.folder.tier} {size} in {str(self.folder.path)!r}"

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

    def start_again(self, cause: str) -> bool:
        """Delete the open store, which the caller has found damaged. Returns False if none is open."""
        if store := self._store:
            self._discard(store, cause)
        return store is not None

    def close(self) -> None:
        self.enabled, self._store = False, None

    def _obstacle(self) -> str | None:
        try:
            if not (obstacle := placement.obstacle(self.folder.located())):
                self.folder.claimed()
        except ConfigError as error:
            if self.folder.is_chosen:
                raise
            return placement.given_up(self.folder, error)
        return obstacle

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
            message = f"{self.folder.label} failed: {error}"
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
        folder = self.folder = self.folder.claimed()
        path, wish = folder.store(self._kind.create, remaining), self._wish.as_allowed_in(folder)
        try:
            inherited = capacity.recorded(folder) or self._last_capacity
            opened = self._kind(path, wish, remaining, inherited=inherited, **self._options)
        except OSError as error:
            if not isinstance(error, Damaged | FileNotFoundError) and path.exists():
                raise
            self._restart(path, str(error))
            raise Damaged(str(error)) from None
        capacity.record(folder, opened.capacity, self._wish)
        if conflict := wish.conflict(folder, opened.earlier_capacity):
            logger.log(logging.INFO if self._wish.allows_shrinking else logging.WARNING, "%s", printable(conflict))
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
        self.folder.discard(path)
        self._on_fault("damaged", f"the store in {str(self.folder.path)!r} starts again empty: {cause}")


def raise_if_all_down(*tiers: RecoveringStore[Any]) -> None:
    """Raise `OSError` if each of `tiers` is off or failed in its last attempt."""
    outages = [tier.outage for tier in tiers if tier.enabled]
    if all(outages):
        causes = [*outages, *(tier.given_up for tier in tiers)]
        raise OSError("; ".join(filter(None, causes)) or "the store is closed")
