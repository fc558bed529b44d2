"""Verifies and removes blocks for the commands. It works in batches, so that engines can keep using the store."""

import errno
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from kvconnector.backend import Scope, checksum
from kvconnector.base.lazy import cached_property
from kvconnector.local import staging
from kvconnector.local.blocks import Blocks, scope_id
from kvconnector.local.capacity import Wish
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import Entries
from kvconnector.local.index import runs, tables
from kvconnector.local.index.database import Damaged
from kvconnector.local.index.queries import IndexQueries
from kvconnector.memory import kernel
from kvconnector.memory.kernel import Int64s, Mask

_NEXT = "SELECT * FROM runs WHERE scope = :id AND serial > :after AND serial <= :last ORDER BY serial LIMIT 128"


@dataclass(frozen=True)
class Checked:
    """The keys of the good and the corrupt blocks of one batch. A block evicted during the read is in neither."""

    good: list[bytes]
    bad: dict[bytes, int]  # with each one's serial number


class Maintenance:
    """Verifies and removes the blocks of one tier.

    It reads the files and does not map them, so it needs only 8 MiB of memory, or one block if that is larger.
    """

    def __init__(self, index: IndexQueries) -> None:
        self._index = index

    def check(self, scope: Scope, only: Container[bytes] | None = None) -> Iterator[Checked]:
        """Compare every block of `scope`, or those with `only` some keys, with its checksum, a batch at a time."""
        for blocks, entries in self._batches(scope):
            if only is not None:
                entries = entries[np.array([key in only for key in blocks.keys_at(entries.places)])]
            for batch in blocks.batches(entries, staging.BATCH_BYTES):
                yield self._check(blocks, batch)

    def drop(self, serials: Int64s) -> None:
        """Remove the blocks with these serial numbers."""
        self._store.to_remove.add(serials)
        self._index.retry_on_timeout(self._store.commit_deferred)

    def cancel_writebacks(self) -> None:
        """Make the disk tier refuse the blocks that engines have read from DRAM and not yet written to it.

        Call this after removing blocks from DRAM and before removing them from the disk. On DRAM it does nothing.
        """
        if isinstance(self._store, Disk):
            self._index.retry_on_timeout(self._store.count_removal)

    def remove(self, scope: Scope) -> Iterator[int]:
        """Remove the blocks of `scope`, and yield how many each batch removed."""
        for _, entries in self._batches(scope):
            self.drop(entries.serials)
            yield len(entries)
        # The scope's description names the model and the namespace, which the user may also want to erase.
        self._index.locked(tables.prune_scopes)

    @cached_property
    def _store(self) -> Dram | Disk:
        """The tier's store. It is opened without a size, so that it keeps its capacity."""
        path = self._index.store
        with self._index.with_remedy() as remaining:
            if self._index.tier == "dram":
                return Dram(path, Wish(), remaining, disk=0)
            return Disk(path, Wish(), remaining)

    def _batches(self, scope: Scope) -> Iterator[tuple[Blocks, Entries]]:
        """Yield the scope's blocks in order, up to the last one stored at the start, as engines may keep adding."""
        with self._index.reading() as txn:
            after, last = -1, txn.run("SELECT serial + count FROM runs ORDER BY serial DESC LIMIT 1")
        while True:
            with self._index.reading() as txn:
                chosen = runs.select(txn, _NEXT, id=scope_id(scope.digest), after=after, last=last)
                if not chosen:
                    return
                found = runs.describe(txn, chosen)
            yield found
            after = chosen[-1].end - 1

    def _check(self, blocks: Blocks, entries: Entries) -> Checked:
        with self._index.with_remedy():
            good = self._intact(blocks, entries)
        if suspects := entries[~good]:
            if not self._index.database.intact():
                raise OSError(f"the {self._index.tier} tier was deleted or replaced meanwhile: try again")
            # Eviction deletes a file before it commits, so the write lock is needed to tell an evicted block from a
            # corrupt one.
            kept = self._index.locked(lambda txn: runs.still_there(txn, suspects.serials))
            with self._index.with_remedy():
                first = cast(Disk, self._store).first_position() if self._index.tier == "disk" else 0
            suspects = suspects[kept & (suspects.positions >= first)]
        bad = dict(zip(blocks.keys_at(suspects.places), suspects.serials.tolist(), strict=True))
        return Checked(blocks.keys_at(entries.places[good]), bad)

    def _intact(self, blocks: Blocks, entries: Entries) -> Mask:
        with staging.staged(blocks, entries.places[entries.positions.argsort()]) as staged:
            whole = self._read(entries, staged)
            views = (kernel.bytes_at(at, blocks.size).data for at in staged.addresses(entries.places).tolist())
            intact: Mask = whole & (entries.crcs == list(map(checksum, blocks.keys_at(entries.places), views)))
            return intact

    def _read(self, entries: Entries, staged: staging.Staged) -> Mask:
        if self._index.tier == "dram":
            try:
                descriptor = os.open(self._index.store / "arena", os.O_RDONLY)
            except FileNotFoundError:
                raise Damaged("the arena is gone") from None
            try:
                return staged.read(descriptor, entries.places, entries.positions)
            finally:
                os.close(descriptor)
        try:
            return cast(Disk, self._store).read(entries, staged)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        # A bad sector affects only the blocks on it, so read them one at a time.
        return np.array(
            [len(entries) > 1 and self._read(entries[at : at + 1], staged)[0] for at in range(len(entries))]
        )
