"""Serves the commands for one tier. It never creates or repairs a store, and keeps its capacity unless told to."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status
from kvconnector.backend.erasure import Erasure
from kvconnector.base import clock
from kvconnector.base.lazy import cached_property
from kvconnector.base.pages import whole_pages
from kvconnector.keys import salts
from kvconnector.local import health, placement, samples
from kvconnector.local.blocks import scope_id
from kvconnector.local.capacity import Wish
from kvconnector.local.folder import Folder, is_current
from kvconnector.local.index import erasures, pins
from kvconnector.local.index.queries import IndexQueries
from kvconnector.local.maintenance import Maintenance
from kvconnector.local.tenant import Tenant
from kvconnector.settings import Settings


class TierInventory(Inventory):
    """The DRAM or the disk tier. One whose folder has no store yet is empty."""

    can_remove = _knows_salts = True

    def __init__(self, folder: Folder, settings: Settings) -> None:
        super().__init__(folder.tier, folder.root)
        self._folder, self._settings, self._is_in_the_clear = folder, settings, folder.tier == "dram"

    def scopes(self, limit: int | None = None) -> list[Scope]:
        return self._index.scopes(limit) if self._index else []

    def holds(self, scope: Scope) -> bool:
        return bool(self._index and self._index.holds(scope))

    def capacity(self) -> int | None:
        return self._index.capacity() if self._index else None

    def usage(self) -> list[BlockCount]:
        return self._index.counts() if self._index else []

    def verify(self, drop: bool) -> Iterator[BlockCount]:
        if not (index := self._index_to_change() if drop else self._index):
            return
        maintenance = Maintenance(index)
        for scope in self.scopes():
            for checked in maintenance.check(scope):
                if drop and checked.bad:
                    maintenance.drop(np.array(list(checked.bad.values())))
                yield _count(scope, len(checked.good) + len(checked.bad), len(checked.bad))

    def verify_keys(self, scope: Scope, keys: Sequence[bytes]) -> list[Status]:
        found: dict[bytes, Status] = {}
        if self._index:
            for checked in Maintenance(self._index).check(scope, set(keys), self._settings):
                found |= dict.fromkeys(checked.good, Status.OK) | dict.fromkeys(checked.bad, Status.CORRUPT)
        return [found.get(key, Status.MISS) for key in keys]

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        oldest = clock.oldest(self._settings.max_age)
        return bool(self._index and self._index.has_successor(scope, depth, parent, oldest))

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        if index := self._index_to_change():
            with Maintenance(index).refusing(
                [scope_id(each.digest) for each in self.scopes() if is_chosen(each)], None
            ):
                yield from self._remove(is_chosen, None)
            self._scrub()

    def expire(self) -> Iterator[BlockCount]:
        if index := self._index_to_change():
            scopes = {scope_id(scope.digest): scope for scope in self.scopes()}
            for removed in Maintenance(index).expire(self._settings):
                yield from (BlockCount(scopes.get(run.scope), run.length, run.length * run.slot) for run in removed)

    def health(self) -> Health:
        if obstacle := placement.obstacle(self._folder):
            return Health(0, 0, 0, [obstacle])
        wish = Wish.of(self._settings, self._folder.tier)
        return health.check(self._folder, self._index if os.path.exists(self._folder.path) else None, wish)

    def _erasing(self, erasure: Erasure) -> AbstractContextManager[object]:
        index = self._index_to_change()
        return Maintenance(index).refusing(self._targets(erasure), erasure.salt_digest) if index else nullcontext()

    def _erase(self, erasure: Erasure) -> Iterator[BlockCount]:
        return self._remove(erasure.covers, erasure.salt_digest)

    def _scrub(self) -> None:
        if index := self._index_to_change():
            Maintenance(index).scrub()

    def _has_erased(self, erasure: Erasure) -> bool:
        if not (self._index and is_current(self._index.store)):
            return False
        with self._index.reading() as txn:
            return erasures.has_any(txn, [Tenant.named(erasure.namespace, salts.NONE).namespace])

    def _resize(self, size: int) -> None:
        if not (index := self._index_to_change()):
            raise ValueError(f"{self._folder.label} has no store yet: set {self._folder.size_variable} for the engine")
        Maintenance(index).resize(size)

    def _unpin(self, is_chosen: Callable[[Scope], bool]) -> int:
        if not (index := self._index_to_change()):
            return 0
        scopes = [scope_id(scope.digest) for scope in self.scopes() if is_chosen(scope)]
        return index.locked(lambda txn: pins.unpin_scopes(txn, scopes))

    def _targets(self, erasure: Erasure) -> list[int]:
        if erasure.is_model:
            return [scope_id(scope.digest) for scope in self.scopes() if erasure.covers(scope)]
        return [Tenant.named(erasure.namespace, salts.NONE).namespace]

    def _remove(self, is_chosen: Callable[[Scope], bool], salt_digest: bytes | None) -> Iterator[BlockCount]:
        samples.remove(self._folder, is_chosen)  # they do not say which salt a request had
        if index := self._index_to_change():
            maintenance = Maintenance(index)
            for scope in filter(is_chosen, self.scopes()):
                for blocks in maintenance.remove(scope, salt_digest):
                    yield _count(scope, blocks)

    def _samples(self) -> dict[Scope, list[bytes]]:
        return samples.read(self._folder)

    def _index_to_change(self) -> IndexQueries | None:
        self._index = IndexQueries.of(self._folder, to_change=True)
        return self._index

    @cached_property
    def _index(self) -> IndexQueries | None:
        return IndexQueries.of(self._folder)


def _count(scope: Scope, blocks: int, bad_blocks: int = 0) -> BlockCount:
    return BlockCount(scope, blocks, blocks * whole_pages(scope.layout.block_bytes), bad_blocks)
