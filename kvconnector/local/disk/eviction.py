"""Makes room on the disk, oldest blocks first.

A whole segment is deleted if all its blocks may go. Otherwise those that may are punched out of its file, so that
pinned blocks and other tenants' shares stay where they are, and are never copied.
"""

from collections.abc import Callable

import numpy as np

from kvconnector.local.disk.segments import SPAN, Segments
from kvconnector.local.index import evictions, runs, tables
from kvconnector.local.index.database import Transaction
from kvconnector.local.index.run import Run
from kvconnector.local.index.shares import Protects, Shares

MOST_SEGMENTS = 4096
_OLDEST_OF_A_TENANT = "SELECT * FROM runs WHERE tenant = :tenant AND NOT pinned ORDER BY serial LIMIT 64"


class Eviction:
    """Evicts inside one write transaction, for the writer of `shares`."""

    def __init__(self, txn: Transaction, segments: Segments, shares: Shares) -> None:
        self._txn, self._segments, self._shares = txn, segments, shares
        self.has_evicted = False

    def down_to(self, most_bytes: int) -> None:
        """Evict until the segments take at most `most_bytes`. Shares give way if that needs it, and then pins."""
        segments = self._segments
        while len(segments.sizes) > 2 * MOST_SEGMENTS:
            segments.delete(next(filter(self._has_no_pin, sorted(segments.sizes)), min(segments.sizes)))
        self.has_evicted |= segments.used_bytes > most_bytes
        for protects in (*Protects, None):
            self._shares.protects, spare = protects or Protects.NOTHING, self._shares.spare if protects else None
            for segment in sorted(segments.sizes) if segments.used_bytes > most_bytes else ():
                if segments.used_bytes <= most_bytes:
                    return
                if segments.sizes[segment] and not (spare and self._thin_out(segment, spare)):
                    segments.delete(segment)

    def within_quotas(self, wanted: int) -> int:
        """Evict the writer's or its namespace's blocks to make room for `wanted` bytes, and return how many fit."""
        wanted, touched = min(wanted, self._shares.writer.most_bytes(self._shares.capacity)), set()
        tables.add_index(self._txn, "runs_by_tenant", "(tenant)")
        for room, payers in self._shares.quotas(has_reservations=False):
            while room < wanted and (payer := next(payers, None)):
                while room < wanted and (evicted := self._evict_oldest(payer, wanted - room)):
                    room += sum(run.length * run.slot for run in evicted)
                    touched |= {run.serial // SPAN for run in evicted}
            wanted = max(0, min(wanted, room))
        for segment in touched:
            self._segments.tidy(segment)
        return wanted

    def _thin_out(self, segment: int, spare: Callable[[int], int]) -> bool:
        """Evict only the blocks of `segment` that may go. Returns False if the whole of it may, or has to."""
        within = {"start": segment * SPAN, "end": (segment + 1) * SPAN}
        query = f"SELECT tenant, pinned, sum(count * slot) AS bytes FROM runs WHERE {runs.BETWEEN} GROUP BY 1, 2"
        held = self._txn.numbers("tenant, pinned, bytes", query, **within)
        if all(not pinned and size <= spare(tenant) for tenant, pinned, size in held):
            query = f"SELECT * FROM runs WHERE {runs.BETWEEN} AND tenant != :writer"
            self._shares.note_lost(runs.select(self._txn, query, writer=self._shares.writer.id, **within))
            return False
        for tenant, pinned, _ in held:
            if not pinned and (allowance := spare(tenant)):
                query = f"SELECT * FROM runs WHERE {runs.BETWEEN} AND tenant = :tenant AND NOT pinned"
                self._evict(runs.select(self._txn, query, tenant=tenant, **within), allowance, rounds_up=False)
        return self._segments.is_tidy(segment) or self._segments.tidy(segment)

    def _evict_oldest(self, tenant: int, wanted: int) -> list[Run]:
        oldest, spare = runs.select(self._txn, _OLDEST_OF_A_TENANT, tenant=tenant), self._shares.spare(tenant)
        return self._evict(oldest, min(wanted, spare), rounds_up=wanted < spare)

    def _evict(self, candidates: list[Run], size: int, *, rounds_up: bool) -> list[Run]:
        """Evict `size` bytes of leading blocks, rounded to whole ones, and return their runs."""
        serials: list[int] = []
        for run in candidates:
            count = max(0, min(run.length, -(-size // run.slot) if rounds_up else size // run.slot))
            serials += range(run.serial, run.serial + count)
            size -= run.length * run.slot
        self._shares.note_lost(evicted := runs.remove(self._txn, np.array(serials, dtype=np.int64)))
        ages = {
            each: self._segments.files.seconds_since_written(each) for each in {run.serial // SPAN for run in evicted}
        }
        counts = (evictions.Evicted(ages[run.serial // SPAN], run.length, run.length * run.slot) for run in evicted)
        evictions.count(self._txn, counts)
        return evicted

    def _has_no_pin(self, segment: int) -> bool:
        query = f"SELECT 1 FROM runs WHERE {runs.BETWEEN} AND pinned LIMIT 1"
        return not self._txn.run(query, start=segment * SPAN, end=(segment + 1) * SPAN)
