"""Tracks the blocks in DRAM that have yet to be written to one disk folder, and which process is writing them."""

from itertools import accumulate
from pathlib import Path

from kvconnector.base.lazy import cached_property
from kvconnector.local.blocks import BATCH_BLOCKS, Blocks, Clock
from kvconnector.local.dram.owners import LockFile
from kvconnector.local.entries import Entries, among, spans
from kvconnector.local.index import runs, tables
from kvconnector.local.index.database import Damaged, Database
from kvconnector.memory.kernel import Int64s

_DIRTY = "SELECT * FROM runs WHERE dirty AND dirty = :disk"
_MOST_RUNS = 512


class DirtyBlocks:
    """The dirty blocks of the DRAM store in `store` for the disk folder with the id `disk`.

    Each is tagged with that id in the index, so any process with the same disk folder can write it, and no other.
    """

    def __init__(self, store: Path, database: Database, disk: int) -> None:
        self._store, self._database, self._disk = store, database, disk

    @cached_property
    def election(self) -> LockFile:
        """The lock of the process that writes back in the background for all. It keeps it for as long as it lives."""
        return LockFile(self._store / f"writer-{self._disk:x}")

    @cached_property
    def turn(self) -> LockFile:
        """The lock of whoever is writing a batch back: the elected process, a save that needs room, or a `close`."""
        return LockFile(self._store / f"writing-{self._disk:x}")

    def resign(self) -> None:
        """Give up the election's lock, if this process holds it."""
        if "election" in vars(self):
            self.election.release()

    def next_victims(self, least_bytes: int, remaining: Clock) -> tuple[Blocks, Entries] | None:
        """Return the lowest-ranked dirty runs of one scope and tenant, whole, up to `least_bytes` or just past it."""
        with self._database.reading(remaining) as txn:
            txn.run("BEGIN")  # one snapshot, or a scope that `clear` has just deleted would look like damage
            query = f"{_DIRTY} ORDER BY rank LIMIT {_MOST_RUNS}"
            if not (rows := txn.numbers("rank, scope, serial, count, slot, tenant", query, disk=self._disk)):
                return None
            rows = [row for row in rows if (row[1], row[5]) == (rows[0][1], rows[0][5])]
            wanted = min(BATCH_BLOCKS, least_bytes / max(1, rows[0][4]))
            earlier = accumulate((row[3] for row in rows), initial=0)
            serials = [row[2] for row, before in zip(rows, earlier, strict=False) if before < wanted]
            query = "SELECT * FROM runs WHERE serial IN (SELECT value FROM json_each(:serials))"
            if not (chosen := runs.select(txn, query, serials=serials)):
                raise Damaged("the index cannot find the blocks that it lists as dirty")
            return runs.describe(txn, sorted(chosen, key=lambda run: run.rank))

    def count(self, remaining: Clock) -> int:
        with self._database.reading(remaining) as txn:
            return int(txn.run(f"SELECT total(count) FROM ({_DIRTY})", disk=self._disk))

    def cleaned(self, remaining: Clock) -> int:
        """Return how many blocks all processes have marked as clean so far."""
        with self._database.reading(remaining) as txn:
            return tables.counter(txn, "cleaned")

    def only_clean(self, entries: Entries, remaining: Clock) -> Entries:
        with self._database.reading(remaining) as txn:
            clean = runs.serials_of(txn, f"{runs.OVERLAPPING} AND NOT dirty", spans=spans(entries.serials))
        return entries[among(entries.serials, clean)]

    def make_dirty(self, serials: Int64s, remaining: Clock) -> None:
        with self._database.writing(remaining) as txn:
            runs.update(txn, spans(serials), "dirty = :disk", disk=self._disk)

    def make_clean(self, serials: Int64s, remaining: Clock) -> None:
        with self._database.writing(remaining) as txn:
            runs.update(txn, spans(serials), "dirty = 0")
            tables.set_counter(txn, "cleaned", tables.counter(txn, "cleaned") + len(serials))
