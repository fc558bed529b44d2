"""Removes a namespace's expired blocks from both tiers, and destroys their bytes."""

import time
from functools import partial
from typing import Any

import numpy as np

from kvconnector.base import clock
from kvconnector.local.blocks import Clock, within
from kvconnector.local.disk.segments import Segments
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import counted_up
from kvconnector.local.index import runs, tables
from kvconnector.local.index.run import Run
from kvconnector.local.recovery import RecoveringStore
from kvconnector.settings import Settings

_EXPIRED = "SELECT * FROM runs WHERE scope IN (SELECT value FROM json_each(:scopes)) AND born < :oldest LIMIT 256"
_DRAM_BYTES_AT_ONCE = 64 << 20  # they are overwritten under the write lock
_LONGEST_PAUSE, _PAUSE_SHARE = 10.0, 10  # between two searches: so many seconds, or 1 / this of the age limit
_STEP_SECONDS = 1.0


def remove_some(store: Dram | Disk, settings: Settings, remaining: Clock) -> list[Run]:
    """Remove a batch of the expired blocks of `settings.namespace`, and return their runs."""
    with store.database.reading(remaining) as txn:
        chosen = {"scopes": tables.scopes_in(txn, settings.namespace), "oldest": clock.oldest(settings.max_age)}
        has_index = txn.run("SELECT 1 FROM sqlite_master WHERE name = 'runs_by_age'")
        if has_index and txn.run(_EXPIRED, **chosen) is None:
            return []
    with store.writing(remaining) as (txn, segments):
        tables.add_index(txn, "runs_by_age", "(scope, born)")
        expired = runs.select(txn, _EXPIRED, **chosen)
        if isinstance(store, Dram):
            sizes = np.array([run.length * run.slot for run in expired])
            expired = expired[: 1 + int(sizes.cumsum().searchsorted(_DRAM_BYTES_AT_ONCE))]
        serials = counted_up([run.serial for run in expired], [run.length for run in expired])
        if isinstance(store, Dram):
            store.wipe(txn, serials)
        elif isinstance(segments, Segments) and runs.remove(txn, serials):
            for segment in segments.untidy():  # a block that was written again has left a copy in an older one
                segments.tidy(segment)
    return expired


class Expiry:
    """Searches the tiers at intervals, on the caller's thread. It does nothing without KVC_MAX_AGE."""

    def __init__(self, settings: Settings, *tiers: RecoveringStore[Any]) -> None:
        self._settings, self._tiers, self._due = settings, tiers, 0.0

    def step(self) -> bool:
        """Remove a batch from each tier if a search is due, and say whether more may be left."""
        if not self._settings.max_age or time.monotonic() < self._due:
            return False
        has_removed = False
        for tier in self._tiers:
            remaining = within(_STEP_SECONDS)
            has_removed |= bool(
                tier.attempt(partial(remove_some, settings=self._settings, remaining=remaining), remaining)
            )
        if not has_removed:
            self._due = time.monotonic() + min(_LONGEST_PAUSE, self._settings.max_age / _PAUSE_SHARE)
        return has_removed
