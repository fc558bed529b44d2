"""Destroys all that the arena holds besides its stored blocks, and gives the free memory back."""

import time
from collections.abc import Callable

from kvconnector.local.blocks import Clock
from kvconnector.local.dram import space
from kvconnector.local.dram.store import Dram
from kvconnector.local.index import runs, tables
from kvconnector.local.index.run import unpack_positions

_BYTES_AT_ONCE = 128 << 20  # engines' saves wait for each step
_WRITER_SECONDS = 1.0
_PADDED = (
    "SELECT runs.* FROM runs JOIN scopes ON id = scope WHERE size < slot AND serial > :after ORDER BY serial LIMIT 64"
)

Step = Callable[[Callable[[Clock], bool]], bool]
"""Runs a function that takes the write lock, and returns its result."""


class Scrubber:
    """One pass over `dram`, beside running engines."""

    def __init__(self, dram: Dram, step: Step) -> None:
        self._dram, self._step = dram, step
        self._cursor, self._patient_until = 0, 0.0

    def run(self) -> None:
        # Writers take free space meanwhile, and those that fail give it back. Hence the second look at the holes.
        for work in (self._punch_holes, self._spoil_reservations, self._punch_holes, self._punch_padding):
            self._cursor, self._patient_until = -1, time.monotonic() + _WRITER_SECONDS
            while self._step(work):
                pass

    def _punch_holes(self, remaining: Clock) -> bool:
        with self._dram.writing(remaining) as (txn, _):
            if extents := space.take_first(txn, "holes", self._cursor, _BYTES_AT_ONCE):
                self._dram.arena.punch(extents)
                space.release(txn, extents)
        self._cursor = sum(extents[-1]) if extents else 0
        return bool(extents)

    def _spoil_reservations(self, remaining: Clock) -> bool:
        """Wait briefly for the writes in flight. Then punch their slots, which makes each of them start again."""
        with self._dram.writing(remaining) as (txn, _):
            if self._cursor < 0:
                self._cursor = tables.next_tick(txn)
            in_flight = list(space.reserved(txn, "id <= :last", last=self._cursor))
            if not in_flight or time.monotonic() > self._patient_until:
                tables.set_counter(txn, "spoiled", max(self._cursor, tables.counter(txn, "spoiled")))
                for slot, positions in in_flight:
                    self._dram.arena.punch(space.extents_of(positions, slot))
                return False
        time.sleep(0.01)
        return True

    def _punch_padding(self, remaining: Clock) -> bool:
        """Clear the rest of each slot that its block does not fill, where an earlier block's bytes may be left."""
        with self._dram.database.reading(remaining) as txn:
            if not (padded := runs.select(txn, _PADDED, after=self._cursor)):
                return False
        with self._dram.writing(remaining) as (txn, _):
            sizes = txn.mapping("id, size", "SELECT * FROM scopes")
            for run in runs.select(txn, runs.OVERLAPPING, spans=[(run.serial, run.end) for run in padded]):
                size = sizes.get(run.scope, run.slot)
                self._dram.arena.punch((at + size, run.slot - size) for at in unpack_positions(run.positions).tolist())
        self._cursor = padded[-1].end - 1
        return True
