"""Reserves room in the ledger before a pack is written, and gives it back after one is deleted."""

import logging
import os
import threading

from kvconnector.settings import Settings
from kvconnector_files.ledger import Ledger, State, held

_LARGEST_DEFAULT = 1 << 40  # some volumes claim exabytes, and others are shared by a whole site
_MOST_CREDIT, _CREDITS_IN_LIMIT = 256 << 20, 1024
_MOST_HEADROOM, _HEADROOMS_IN_LIMIT = 16 << 20, 24


def in_units(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.1f} MiB"


class Quota:
    """This process's use of the size limit.

    It reserves a little more than a pack needs, so that most packs of a large store need no visit to the ledger. A scan
    cannot see that credit and may hand it out again, which is why the store can exceed its limit by each writer's.
    """

    def __init__(self, ledger: Ledger, settings: Settings, volume: os.statvfs_result) -> None:
        self._ledger, self._wish, self._may_shrink = ledger, settings.files_size, settings.allow_shrink is not False
        room = ledger.last.used + volume.f_bavail * volume.f_frsize
        self._default = min(room // 2, _LARGEST_DEFAULT) if volume.f_blocks else _LARGEST_DEFAULT
        self._has_set_limit = False
        self._lock = threading.Lock()
        self._credit = self._epoch = 0

    def limit(self, state: State) -> int:
        if not self._wish or (self._has_set_limit and state.limit):
            return state.limit or self._default
        return self._wish if self._may_shrink else max(self._wish, state.limit)

    def usable(self, state: State) -> int:
        """Return what the engines' packs may take. The rest is for warm-up blocks, for which nothing is evicted."""
        limit = self.limit(state)
        return limit - min(limit // _HEADROOMS_IN_LIMIT, _MOST_HEADROOM)

    def shortfall(self, state: State, size: int) -> int:
        """Return how much to evict, for a pack of `size` and for new credit."""
        return state.used + size + self._most_credit(state) - self.usable(state)

    def set_limit(self, root: int, deadline: float) -> None:
        """Make KVC_FILES_SIZE the limit of every process, unless that was done before."""

        def change(state: State) -> State | None:
            return state._replace(limit=limit) if (limit := self.limit(state)) != state.limit else None

        if self._wish and not (self._has_set_limit and self._ledger.last.limit):
            states = self._ledger.update(root, change, deadline)
            self._has_set_limit = True
            if states and states[1].limit < states[0].limit:
                logging.getLogger("kvconnector").warning(
                    "KVC_FILES_SIZE shrinks the shared store from %s to %s for every host: "
                    "unless that is meant, give all the same size, or set KVC_ALLOW_SHRINK=off",
                    *(in_units(state.limit) for state in states),
                )

    def reserve(self, root: int, size: int, deadline: float, *, transient: bool) -> int | None:
        """Take room for a draft that exists already, so that a scan sees it. Returns the epoch, or None if full."""

        def change(state: State) -> State | None:
            needed = max(0, size - self._credit_in(state))
            free = (self.limit(state) if transient else self.usable(state)) - state.used
            taken = needed if transient else min(free, needed + self._most_credit(state))
            has_room = state.scan and needed <= free
            return state._replace(used=state.used + taken, added=state.added + taken) if has_room else None

        with held(self._lock, deadline):
            if self._credit_in(self._ledger.last) < size:
                if not (states := self._ledger.update(root, change, deadline)):
                    return None
                before, after = states
                self._credit, self._epoch = self._credit_in(before) + after.used - before.used, after.epoch
            self._credit -= size
            return self._epoch

    def refund(self, root: int, size: int, epoch: int, deadline: float) -> None:
        """Take back the room of a draft that failed or a pack that was replaced, as credit if that stays small."""
        with held(self._lock, deadline):
            if epoch == self._epoch and self._credit + size <= self._most_credit(self._ledger.last):
                self._credit += size
                return
        self.release(root, size, self._ledger.last._replace(epoch=epoch), deadline)

    def release(self, root: int, size: int, seen: State, deadline: float, cursor: int = 0) -> None:
        """Give back the room of packs that were deleted after the ledger was `seen`, and move that scan's cursor on."""

        def change(state: State) -> State | None:
            new = state._replace(
                used=max(0, state.used - size) if state.epoch == seen.epoch else state.used,
                cursor=max(state.cursor, cursor) if state.scan == seen.scan else state.cursor,
            )
            return None if new == state else new

        if size or cursor:
            self._ledger.update(root, change, deadline)

    @property
    def has_credit(self) -> bool:
        return self._credit > 0

    def return_credit(self, root: int, deadline: float) -> None:
        with held(self._lock, deadline):
            credit, self._credit = self._credit, 0
            self.release(root, credit, self._ledger.last._replace(epoch=self._epoch), deadline)

    def _credit_in(self, state: State) -> int:
        return self._credit if state.epoch == self._epoch else 0

    def _most_credit(self, state: State) -> int:
        return min(self.limit(state) // _CREDITS_IN_LIMIT, _MOST_CREDIT)
