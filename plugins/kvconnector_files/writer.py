"""Writes a pack within the size limit, and evicts the least recently used ones to make room for it."""

import enum
import errno
import time
from collections.abc import Callable
from contextlib import suppress

from kvconnector_files import eviction_list, packs
from kvconnector_files.drafts import Draft
from kvconnector_files.errors import NO_ROOM
from kvconnector_files.ledger import Ledger, State
from kvconnector_files.quota import Quota
from kvconnector_files.saves import Save
from kvconnector_files.scanner import Scanner
from kvconnector_files.store import Store

_SHARE_EVICTED_FROM_FULL_VOLUME = 32  # one in so many bytes, so that the next packs need not fail first too
# With snapshots, or a neighbour that takes all room, evicting frees nothing. That must not empty the store at once.
_FRUITLESS_EVICTIONS, _PAUSE_AFTER_THEM = 3, 5.0
_MOST_SCANS = 3  # a scan may have begun too early to see a pack, or its packs may be used before they can be evicted


class _Eviction(enum.Enum):
    WENT_ON = enum.auto()
    LIST_ENDED = enum.auto()
    ALL_IN_USE = enum.auto()


class Writer:
    def __init__(
        self, store: Store, ledger: Ledger, quota: Quota, scanner: Scanner, on_full_volume: Callable[[], None]
    ) -> None:
        self._store, self._ledger, self._quota, self._scanner = store, ledger, quota, scanner
        self._on_full_volume = on_full_volume
        self._paused_until = 0.0

    def write(self, root: int, name: str, data: memoryview, save: Save, seconds: float, replace: bool) -> None:
        """Do what `PackedBackend.write_object` describes. At most half of `seconds` goes to making room."""
        size, deadline = packs.room_for(len(data)), time.monotonic() + seconds
        if not replace and packs.status(root, name):
            raise FileExistsError(errno.EEXIST, "it is stored already", name)
        halfway, is_last_try = deadline - seconds / 2, False
        scans, fruitless, outcome = 0, 0, None
        while True:
            try:
                if self._try(root, name, data, save, deadline, replace):
                    return
                amount = self._quota.shortfall(state := self._ledger.last, size)
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._on_full_volume()
                fruitless += outcome is _Eviction.WENT_ON
                if fruitless >= _FRUITLESS_EVICTIONS:
                    self._paused_until = time.monotonic() + _PAUSE_AFTER_THEM
                if time.monotonic() < self._paused_until:
                    raise
                state = self._ledger.read(root, deadline)
                amount = max(size, state.used // _SHARE_EVICTED_FROM_FULL_VOLUME)
            if is_last_try or time.monotonic() > halfway or (save.transient and state.scan):
                raise OSError(errno.ENOSPC, "the store is full")
            outcome = self._evict(root, state, amount, save, halfway, deadline)
            if outcome is _Eviction.LIST_ENDED and scans < _MOST_SCANS:
                scans += 1
                self._await_scan(root, state, halfway)
            elif outcome is _Eviction.WENT_ON:
                scans = 0
            else:
                is_last_try = True  # another writer may have made room meanwhile

    def _await_scan(self, root: int, state: State, deadline: float) -> None:
        try:
            self._scanner.await_next(root, state.scan, deadline)
        except OSError as error:
            if error.errno in NO_ROOM:
                self._paused_until = time.monotonic() + _PAUSE_AFTER_THEM
            raise

    def _try(self, root: int, name: str, data: memoryview, save: Save, deadline: float, replace: bool) -> bool:
        """Write the pack if the ledger has room for it, and say whether it had."""
        size, quota, epoch = packs.room_for(len(data)), self._quota, None
        if not save.transient:
            quota.set_limit(root, deadline)
        draft = Draft(self._store, root, size, deadline - time.monotonic())
        save.saw(draft.created)
        try:
            if (epoch := quota.reserve(root, size, deadline, transient=save.transient)) is None:
                if size > quota.usable(self._ledger.last):
                    raise OSError(errno.EFBIG, "the pack is larger than the store")
                draft.discard()
                return False
            draft.fill(data)
            replaced = draft.publish(name, replace)
        except BaseException:
            if draft.discard() and epoch is not None and not draft.may_be_published:
                with suppress(OSError):  # the next scan finds the room
                    quota.refund(root, size, epoch, deadline)
            raise
        save.has_written = True
        if replaced:
            with suppress(OSError):
                quota.refund(root, replaced, epoch, deadline)
        if not save.transient:
            self._scanner.start_if_due(root, quota.limit(self._ledger.last), draft.created)
        return True

    def _evict(self, root: int, state: State, amount: int, save: Save, until: float, deadline: float) -> _Eviction:
        """Delete about `amount` bytes of listed packs. Writers that do so at once each count only what they deleted."""
        freed, cursor, own = 0, state.cursor, set(save.keys)
        try:
            while entries := eviction_list.read(root, state.scan, cursor):
                for (used_at, name), after in entries:
                    if save.overlaps(used_at):
                        return _Eviction.WENT_ON if freed else _Eviction.ALL_IN_USE
                    cursor = after  # first, so that a file which cannot be deleted fails only one save
                    if packs.key_of(name) not in own:
                        freed += packs.delete(root, name, unless_changed_from=used_at)
                    if freed >= amount or time.monotonic() > until:
                        return _Eviction.WENT_ON
            return _Eviction.WENT_ON if freed else _Eviction.LIST_ENDED
        finally:
            if cursor != state.cursor:
                self._quota.release(root, freed, state, deadline, cursor)
