"""Counts the blocks that this process evicts from DRAM, by the time since their last use.

A run records only the tick of its last use. The table `times` gives the time of some ticks, and a tick was given out at
about the time of the last row that is not after it.
"""

import time
from collections import deque
from collections.abc import Sequence

from kvconnector.local.index import evictions, tables
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.evictions import Evicted
from kvconnector.local.index.run import Run

_PRECISION = 32  # thinning the table overstates an age by less than one part in this many
_THIN_EVERY = 256  # seconds
_TIMES_OF = (
    "SELECT item.value AS used, second FROM json_each(:ticks) AS item CROSS JOIN times "
    "ON tick = (SELECT max(tick) FROM times WHERE tick <= item.value)"
)


def now() -> int:
    """Return the second on the wall clock, which is the only clock that all processes share."""
    return int(time.time())


class EvictionAges:
    """Collects evictions in memory, so that a save runs no statement for them, and writes them about once a second."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, list[tuple[int, int, int]]]] = deque()
        self._noted: int | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, evicted: Sequence[Run]) -> None:
        """Queue the runs that a committed transaction has evicted."""
        if evicted:
            self._waiting.append((now(), [(run.used, run.length, run.slot) for run in evicted]))

    def keep_time(self, txn: Transaction) -> None:
        """Record the time of the next tick, once a second. Call this at the start of each write transaction."""
        if (second := now()) == self._noted:
            return
        self._noted = second
        if (last := txn.run("SELECT second FROM times ORDER BY tick DESC LIMIT 1")) != second:
            tick = tables.counter(txn, "tick") + 1
            txn.run("INSERT OR REPLACE INTO times VALUES (:tick, :second)", tick=tick, second=second)
            if isinstance(last, int) and last // _THIN_EVERY != second // _THIN_EVERY:
                _thin(txn, second)
        self.write(txn)

    def write(self, txn: Transaction) -> None:
        """Add the queued evictions to the store's totals."""
        if not (taken := [self._waiting.popleft() for _ in range(len(self._waiting))]):
            return
        ticks = list({used for _, runs in taken for used, _, _ in runs})
        used_at = txn.mapping("used, second", _TIMES_OF, ticks=ticks)
        evictions.count(
            txn,
            (
                Evicted(second - used_at[used] if used in used_at else None, blocks, blocks * slot)
                for second, runs in taken
                for used, blocks, slot in runs
            ),
        )


def _thin(txn: Transaction, second: int) -> None:
    """Keep only the first row of each interval, whose length is a power of two and grows with the row's age."""
    surplus, kept = [], 0
    for tick, at in txn.numbers("tick, second", "SELECT * FROM times"):
        shift = max(0, (max(0, second - at) // _PRECISION).bit_length() - 1)
        if at >> shift == kept >> shift:
            surplus.append(tick)
        else:
            kept = at
    txn.run("DELETE FROM times WHERE tick IN (SELECT value FROM json_each(:ticks))", ticks=surplus)
