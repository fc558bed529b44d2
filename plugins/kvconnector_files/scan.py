"""Goes through the whole store: lists its oldest packs, deletes what dead writers left, and corrects the ledger."""

import heapq
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from kvconnector_files import drafts, eviction_list, packs
from kvconnector_files.drafts import Draft
from kvconnector_files.errors import ABSENT, NO_ROOM, ignoring
from kvconnector_files.eviction_list import Entry
from kvconnector_files.ledger import Ledger, State
from kvconnector_files.store import Store

HEARTBEAT = 0.5  # seconds

_FEWEST_LISTED, _PACKS_FOR_EACH_LISTED = 4096, 4
_ROOM_FOR_EACH_LISTED = 1024  # bytes, which is several times what a line takes
_PACK_DEPTH = 3
_TO_UPDATE = 30.0  # seconds


class _Needless(Exception):
    """Another scan has finished first, or the backend is closing."""


class Scan:
    """One scan, which writers do not wait for. If several run at once, the first to finish counts."""

    def __init__(self, store: Store, ledger: Ledger, root: int, closed: threading.Event) -> None:
        self._store, self._ledger, self._root, self._closed = store, ledger, root, closed
        self._pack_bytes = self._packs = self._draft_bytes = 0
        self._is_complete = True
        self._beat_at = time.monotonic()

    def run(self, seen: State) -> None:
        """Scan, unless another process has begun or finished one since the ledger was `seen`."""

        def claim(state: State) -> State | None:
            is_same = (state.scan, state.heartbeat) == (seen.scan, seen.heartbeat)
            return state._replace(heartbeat=state.heartbeat + 1) if is_same else None

        with ignoring(*NO_ROOM):  # a volume that is too full even for a rename needs the scan most
            if not self._ledger.update(self._root, claim, _deadline()):
                return
        self._start = self._ledger.read(self._root, _deadline())
        with suppress(_Needless):
            # Drafts come first: one that is published meanwhile is then seen at least once.
            self._clear_drafts()
            listed = max(_FEWEST_LISTED, self._start.packs // _PACKS_FOR_EACH_LISTED)
            self._finish(heapq.nsmallest(listed, self._entries("")))

    def _clear_drafts(self) -> None:
        now = 0
        with ignoring(*NO_ROOM):
            (clock := Draft(self._store, self._root, 0, _TO_UPDATE)).discard()
            now = clock.created
        self._draft_bytes, abandoned = drafts.inspect(self._root, now)
        for name in abandoned:
            drafts.delete(self._root, name)

    def _entries(self, folder: str) -> Iterator[Entry]:
        is_empty = True
        for found in self._contents(folder):
            self._beat()
            is_empty = False
            yield from self._entries(found) if isinstance(found, str) else [found]
        if is_empty:
            packs.delete_if_empty(self._root, folder)

    def _contents(self, folder: str) -> Iterator[str | Entry]:
        """Yield a folder's folders or packs. One that fails is left out, or it could prevent all eviction."""
        try:
            if folder.count("/") < _PACK_DEPTH:
                yield from packs.folders_in(self._root, folder, ABSENT)
                return
            for name, seen in packs.packs_in(self._root, folder, ABSENT):
                self._pack_bytes += packs.room_for(seen.st_size)
                self._packs += 1
                yield Entry(seen.st_mtime_ns, name)
        except OSError:
            if not folder:
                raise
            self._is_complete = False

    def _beat(self) -> None:
        def change(state: State) -> State | None:
            return state._replace(heartbeat=state.heartbeat + 1) if state.scan == self._start.scan else None

        if self._closed.is_set():
            raise _Needless
        if time.monotonic() - self._beat_at > HEARTBEAT:
            with suppress(OSError):
                if not self._ledger.update(self._root, change, _deadline()):
                    raise _Needless
            self._beat_at = time.monotonic()

    def _finish(self, oldest: list[Entry]) -> None:
        """Publish the list. If the volume has no room even for that, delete its first packs and try once more."""
        with ignoring(*NO_ROOM):
            self._publish(oldest)
            return
        freed = 0
        for used_at, name in oldest:
            if (freed := freed + packs.delete(self._root, name, used_at)) > _ROOM_FOR_EACH_LISTED * len(oldest):
                break
        self._pack_bytes -= freed
        self._publish(oldest)

    def _publish(self, oldest: list[Entry]) -> None:
        scan = 1 + secrets.randbits(48)

        def change(state: State) -> State | None:
            if state.scan != self._start.scan:
                return None
            used = self._corrected(state)
            state = state._replace(used=used, epoch=state.epoch + (used < state.used), packs=self._packs)
            return state._replace(scan=scan, added_at_scan=state.added, cursor=0, heartbeat=0)

        earlier, unused = eviction_list.files(self._root), [eviction_list.file_of(scan)]
        try:
            eviction_list.write(self._store, self._root, scan, oldest)
            if self._ledger.update(self._root, change, _deadline()):
                unused = earlier
        finally:
            eviction_list.delete(self._root, unused)

    def _corrected(self, state: State) -> int:
        """Return `state.used`, moved only as far as the scan proves it wrong, given what others did meanwhile."""
        added = state.added - self._start.added
        released = added - (state.used - self._start.used)
        most = self._pack_bytes + self._draft_bytes + added if self._is_complete else state.used
        return max(min(state.used, most), self._pack_bytes - released, 0)


def _deadline() -> float:
    return time.monotonic() + _TO_UPDATE
