"""Answers the commands' questions about one tier, without creating a store, repairing one or changing its capacity."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvconnector.backend import BlockCount, Health, Inventory, Scope, Status
from kvconnector.base.lazy import cached_property
from kvconnector.base.pages import whole_pages
from kvconnector.local import health, placement, samples
from kvconnector.local.capacity import Wish
from kvconnector.local.folder import Folder
from kvconnector.local.index.queries import IndexQueries
from kvconnector.local.maintenance import Maintenance


class TierInventory(Inventory):
    """The DRAM or the disk tier. One whose folder has no store yet is empty."""

    can_remove = True

    def __init__(self, folder: Folder, wish: Wish) -> None:
        super().__init__(folder.tier, folder.root)
        self._folder, self._wish = folder, wish

    def scopes(self, limit: int | None = None) -> list[Scope]:
        return self._index.scopes(limit) if self._index else []

    def holds(self, scope: Scope) -> bool:
        return bool(self._index and self._index.holds(scope))

    def capacity(self) -> int | None:
        return self._index.capacity() if self._index else None

    def usage(self) -> list[BlockCount]:
        return [_count(*held) for held in self._index.counts().items()] if self._index else []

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
            for checked in Maintenance(self._index).check(scope, set(keys)):
                found |= dict.fromkeys(checked.good, Status.OK) | dict.fromkeys(checked.bad, Status.CORRUPT)
        return [found.get(key, Status.MISS) for key in keys]

    def has_successor(self, scope: Scope, depth: int, parent: bytes | None) -> bool:
        return bool(self._index and self._index.has_successor(scope, depth, parent))

    def remove(self, is_chosen: Callable[[Scope], bool]) -> Iterator[BlockCount]:
        samples.remove(self._folder, is_chosen)
        if not (index := self._index_to_change()):
            return
        maintenance = Maintenance(index)
        maintenance.cancel_writebacks()
        for scope in filter(is_chosen, self.scopes()):
            for blocks in maintenance.remove(scope):
                yield _count(scope, blocks)

    def health(self) -> Health:
        if obstacle := placement.obstacle(self._folder):
            return Health(0, 0, 0, [obstacle])
        return health.check(self._folder, self._index if os.path.exists(self._folder.path) else None, self._wish)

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
