"""Verifies, erases and resizes a tier for the commands. It works in batches, so that engines can go on using it."""

import errno
import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

import numpy as np

from kvconnector.backend import Scope, checksum
from kvconnector.base import clock, units
from kvconnector.base.lazy import cached_property
from kvconnector.local import capacity, expiry, staging
from kvconnector.local.blocks import Blocks, Clock, scope_id, within
from kvconnector.local.capacity import Wish
from kvconnector.local.disk.segments import Segments
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram import shrinking
from kvconnector.local.dram.owners import Owner
from kvconnector.local.dram.scrubbing import Scrubber
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import Entries
from kvconnector.local.index import erasures, pins, runs, tables, tenants
from kvconnector.local.index.database import Damaged, Transaction
from kvconnector.local.index.queries import LOCK_WAIT_SECONDS, IndexQueries
from kvconnector.local.index.run import Run
from kvconnector.local.tenant import Tenant
from kvconnector.memory import kernel
from kvconnector.memory.kernel import Int64s, Mask
from kvconnector.settings import Settings

_T = TypeVar("_T")
_NEXT = (
    "SELECT * FROM runs WHERE scope = :id AND serial > :after AND serial <= :last "
    "AND tenant = coalesce(:tenant, tenant) ORDER BY serial LIMIT 128"
)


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

    def check(
        self, scope: Scope, only: Container[bytes] | None = None, settings: Settings | None = None
    ) -> Iterator[Checked]:
        """Compare every block of `scope`, or those with `only` some keys, with its checksum, a batch at a time.

        With `settings`, the blocks that an engine would miss under them are left out.
        """
        for blocks, entries in self._batches(scope):
            if only is not None:
                entries = entries[np.array([key in only for key in blocks.keys_at(entries.places)])]
            if settings:
                lacks_key = self._index.tier == "dram" and not settings.encryption_key_file
                entries = replace(blocks, tenant=Tenant.of(settings, b""), lacks_key=lacks_key).usable_in_dram(entries)
            for batch in blocks.batches(entries, staging.BATCH_BYTES):
                yield self._check(blocks, batch)

    def drop(self, serials: Int64s) -> None:
        """Remove the blocks with these serial numbers."""
        self._store.to_remove.add(serials)
        self._index.retry_on_timeout(self._store.commit_deferred)

    def remove(self, scope: Scope, salt_digest: bytes | None = None) -> Iterator[int]:
        """Remove the blocks of `scope`, or only those of one salt, and yield how many each batch removed."""
        tenant = None if salt_digest is None else Tenant.named(scope.namespace, salt_digest).id
        for _, entries in self._batches(scope, tenant):
            self.drop(entries.serials)
            yield len(entries)
        # These name the model, the namespace and the salt, which the user may also want to erase.
        for prune in (tables.prune_scopes, tenants.prune, pins.prune):
            self._index.locked(prune)

    @contextmanager
    def refusing(self, targets: list[int], salt_digest: bytes | None) -> Iterator[None]:
        """Keep the blocks of an erasure out of the tier, as `erasures.refuse` describes."""

        def begin(txn: Transaction) -> Owner:
            erasures.begin(txn, (owner := Owner(self._index.store)).id, targets, salt_digest)
            return owner

        owner = self._index.locked(begin)
        try:
            yield
        finally:
            owner.lock.release()  # if the next step fails, any writer takes it from here
            self._index.locked(lambda txn: erasures.end(txn, owner.id, clock.now()))

    def expire(self, settings: Settings) -> Iterator[list[Run]]:
        """Remove the expired blocks of `settings.namespace`, and yield the runs of each batch."""
        while removed := self._index.retry_on_timeout(partial(expiry.remove_some, self._store, settings)):
            yield removed

    def scrub(self) -> None:
        """Destroy all that the tier's files hold besides its stored blocks."""
        if isinstance(store := self._store, Dram):
            Scrubber(store, self._index.retry_on_timeout).run()
            return

        def on_segments(work: Callable[[Segments], _T]) -> _T:
            def step(remaining: Clock) -> _T:
                with store.writing(remaining) as (_, segments):
                    return work(segments)

            return self._index.retry_on_timeout(step)

        on_segments(Segments.reconcile_with_files)
        for segment in on_segments(Segments.untidy):
            on_segments(partial(Segments.tidy, segment=segment, durably=True))

    def resize(self, size: int) -> None:
        """Set the capacity, and evict what no longer fits. Raises `ValueError` if the pins would not."""
        if (pinned := self._index.locked(pins.pinned_bytes)) > size // pins.SHARE:
            raise ValueError(
                f"the pins in {self._index.folder.label} take {units.size(pinned)}, so it needs at least "
                f"{units.size(pins.SHARE * pinned)}: choose that, or run `kvconnector unpin` first"
            )
        if isinstance(store := self._store, Dram):
            while self._index.retry_on_timeout(partial(shrinking.resize_step, store, size)):
                pass
        else:
            self._index.retry_on_timeout(
                lambda remaining: Disk(store.store, Wish(size), remaining).commit_deferred(remaining)
            )
        capacity.record(self._index.folder, size, Wish())

    @cached_property
    def _store(self) -> Dram | Disk:
        """The tier's store. It is opened without a size, so that it keeps its capacity."""
        path = self._index.store
        with self._index.with_remedy() as remaining:
            if self._index.tier == "dram":
                return Dram(path, Wish(), remaining, disk=0)
            return Disk(path, Wish(), remaining)

    def _batches(self, scope: Scope, tenant: int | None = None) -> Iterator[tuple[Blocks, Entries]]:
        """Yield the scope's blocks in order, up to the last one stored at the start, as engines may keep adding."""
        with self._index.reading() as txn:
            after, last = -1, txn.run("SELECT serial + count FROM runs ORDER BY serial DESC LIMIT 1")
        while True:
            with self._index.reading() as txn:
                chosen = runs.select(txn, _NEXT, id=scope_id(scope.digest), after=after, last=last, tenant=tenant)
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
                if self._index.tier == "disk":
                    disk = cast(Disk, self._store)
                    kept &= suspects.positions >= disk.first_position()
                    kept &= ~disk.were_dropped(blocks, suspects, within(LOCK_WAIT_SECONDS))
            suspects = suspects[kept]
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
