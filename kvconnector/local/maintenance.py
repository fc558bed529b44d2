"""Verifies and removes blocks for the commands. It works in batches, so that engines can keep using the store."""

import errno
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from kvconnector.backend import Scope, checksum
from kvconnector.base.lazy import cached_property
from kvconnector.local import staging
from kvconnector.local.blocks import BATCH_BLOCKS, Blocks, Entry, batch_length, scope_id
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.index import tables
from kvconnector.local.index.database import Damaged
from kvconnector.local.index.queries import IndexQueries
from kvconnector.memory import kernel

_NEXT = (
    "SELECT * FROM blocks WHERE scope = :id AND position > :after AND position <= :last ORDER BY position LIMIT :count"
)


@dataclass(frozen=True)
class Checked:
    """The keys of the good and the corrupt blocks of one batch. A block evicted during the read is in neither."""

    good: list[bytes]
    bad: dict[bytes, Entry]


class Maintenance:
    """Verifies and removes the blocks of one tier.

    It reads the files and does not map them, so it needs only 8 MiB of memory, or one block if that is larger.
    """

    def __init__(self, index: IndexQueries) -> None:
        self._index = index

    def check(self, scope: Scope) -> Iterator[Checked]:
        """Compare every block of `scope` with its checksum, and yield the result of each batch."""
        for blocks, entries in self._batches(scope, _batch_size(scope)):
            yield self._check(blocks, entries)

    def check_keys(self, scope: Scope, keys: Sequence[bytes]) -> Iterator[Checked]:
        """Do the same as `check` for those of `keys` that are stored."""
        query = f"SELECT blocks.* FROM json_each(:places) AS item CROSS JOIN blocks ON blocks.key = {tables.KEY}"
        for first in range(0, len(keys), count := _batch_size(scope)):
            some = keys[first : first + count]
            with self._index.reading() as txn:
                found = tables.describe(txn, query, places=list(range(len(some))), keys=b"".join(some))
            if found:
                yield self._check(*found)

    def drop(self, entries: Sequence[Entry]) -> None:
        """Remove the blocks at `entries`. A block that has since been stored at the same position is kept."""
        self._store.schedule_removal(entries)
        self._index.retry_on_timeout(self._store.commit_deferred)

    def cancel_writebacks(self) -> None:
        """Make the disk tier refuse the blocks that engines have read from DRAM and not yet written to it.

        Call this after removing blocks from DRAM and before removing them from the disk. On DRAM it does nothing.
        """
        if isinstance(self._store, Disk):
            self._index.retry_on_timeout(self._store.count_removal)

    def remove(self, scope: Scope) -> Iterator[int]:
        """Remove the blocks of `scope`, and yield how many each batch removed."""
        for _, entries in self._batches(scope, BATCH_BLOCKS):
            self.drop(list(entries.values()))
            yield len(entries)
        # The scope's description names the model and the namespace, which the user may also want to erase.
        self._index.locked(tables.prune_scopes)

    @cached_property
    def _store(self) -> Dram | Disk:
        """The tier's store. It is opened without a size, so that it keeps its capacity."""
        path = self._index.store
        with self._index.with_remedy() as remaining:
            return Dram(path, None, remaining, disk=0) if self._index.tier == "dram" else Disk(path, None, remaining)

    def _batches(self, scope: Scope, count: int) -> Iterator[tuple[Blocks, dict[int, Entry]]]:
        """Yield the scope's blocks by position, up to the last one in use at the start, as engines may keep adding."""
        with self._index.reading() as txn:
            after, last = -1, txn.run("SELECT max(position) FROM blocks")
        while True:
            with self._index.reading() as txn:
                found = tables.describe(txn, _NEXT, id=scope_id(scope.digest), after=after, last=last, count=count)
            if not found:
                return
            yield found
            after = max(entry.position for entry in found[1].values())

    def _check(self, blocks: Blocks, entries: dict[int, Entry]) -> Checked:
        with self._index.with_remedy():
            good = self._intact(blocks, entries)
        if suspects := {place: entry for place, entry in entries.items() if place not in good}:
            if not self._index.database.intact():
                raise OSError(f"the {self._index.tier} tier was deleted or replaced meanwhile: try again")
            # Eviction deletes a file before it commits, so the write lock is needed to tell an evicted block from a
            # corrupt one.
            kept = self._index.locked(lambda txn: tables.still_there(txn, list(suspects.values())))
            with self._index.with_remedy():
                first = cast(Disk, self._store).first_position() if self._index.tier == "disk" else 0
            suspects = {
                place: entry for place, entry in suspects.items() if entry.position in kept and entry.position >= first
            }
        return Checked(blocks.keys_at(sorted(good)), {blocks.keys[place]: entry for place, entry in suspects.items()})

    def _intact(self, blocks: Blocks, entries: dict[int, Entry]) -> set[int]:
        with staging.staged(blocks, sorted(entries, key=entries.__getitem__)) as staged:
            whole = self._read(entries, staged)
            views = (kernel.bytes_at(address, blocks.size).data for address in staged.addresses(whole))
            crcs = map(checksum, blocks.keys_at(whole), views)
            return {place for place, crc in zip(whole, crcs, strict=True) if crc == entries[place].crc}

    def _read(self, entries: dict[int, Entry], staged: staging.Staged) -> list[int]:
        if self._index.tier == "dram":
            try:
                descriptor = os.open(self._index.store / "arena", os.O_RDONLY)
            except FileNotFoundError:
                raise Damaged("the arena is gone") from None
            try:
                return staged.read(descriptor, {place: entry.position for place, entry in entries.items()})
            finally:
                os.close(descriptor)
        disk = cast(Disk, self._store)
        try:
            return disk.read(entries, staged)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        # A bad sector affects only the blocks on it, so read them one at a time.
        singly = entries.items() if len(entries) > 1 else ()
        return [whole for place, entry in singly for whole in self._read({place: entry}, staged)]


def _batch_size(scope: Scope) -> int:
    return batch_length(scope.layout.block_bytes, staging.BATCH_BYTES)
