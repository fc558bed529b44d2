"""Pins a prompt in both tiers, after copying to each what only the other has."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kvconnector.backend.inventory import Pinned
from kvconnector.base import units
from kvconnector.local import staging
from kvconnector.local.access import Access
from kvconnector.local.blocks import Blocks, Clock
from kvconnector.local.disk.store import Disk
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import without
from kvconnector.local.index import pins, search, tables
from kvconnector.local.index.database import Transaction
from kvconnector.local.reader import Reader
from kvconnector.local.recovery import RecoveringStore
from kvconnector.local.writeback import Writeback
from kvconnector.memory.kernel import Int64s

Chain = tuple[Access, Int64s]
"""A prompt in one scope, and the places of it that are stored and that a hit needs."""


class Pinning:
    """Pins and unpins. Its methods raise `OSError` if a tier fails."""

    def __init__(
        self, dram: RecoveringStore[Dram], disk: RecoveringStore[Disk], reader: Reader, writeback: Writeback
    ) -> None:
        self._dram, self._disk, self._reader, self._writeback = dram, disk, reader, writeback

    def run(self, chains: Sequence[Chain], is_pinned: bool, remaining: Clock) -> list[Pinned]:
        results, work = [], self._pin if is_pinned else self._unpin
        tiers: list[RecoveringStore[Any]] = [self._dram, self._disk]
        for tier in (tier for tier in tiers if tier.enabled):
            if (result := tier.attempt(partial(work, chains=chains, remaining=remaining), remaining)) is None:
                raise OSError(tier.outage or f"{tier.folder.label} gave no answer in time")
            results.append(result)
        return results

    def _pin(self, store: Dram | Disk, chains: Sequence[Chain], remaining: Clock) -> Pinned:
        count = 0
        for number, (access, places) in enumerate(chains):
            with store.database.reading(remaining) as txn:
                if refusal := _refusal(txn, store, chains[number:]):
                    return Pinned(_name(store), count, refusal)
            self._complete(store, access, places, remaining)
            with store.database.writing(remaining) as txn:
                if refusal := _refusal(txn, store, [(access, places)]):  # another command may have pinned meanwhile
                    return Pinned(_name(store), count, refusal)
                blocks = _forms(store, access.blocks)[0]
                pins.pin(txn, blocks, found := blocks.unexpired(search.find(txn, blocks, places)))
            count += len(found)
        return Pinned(_name(store), count)

    def _unpin(self, store: Dram | Disk, chains: Sequence[Chain], remaining: Clock) -> Pinned:
        count = 0
        with store.database.writing(remaining) as txn:
            for blocks in (form for access, _ in chains for form in _forms(store, access.blocks)):
                count += pins.unpin(txn, blocks, search.find(txn, blocks, np.arange(len(blocks.keys))))
        return Pinned(_name(store), count)

    def _complete(self, store: Dram | Disk, access: Access, places: Int64s, remaining: Clock) -> None:
        blocks = access.blocks
        if isinstance(store, Dram):
            self._reader.promote(access, without(places, store.find(blocks, places, remaining).places), remaining)
        elif dram := self._dram.opened:
            lacking = without(places, store.far_from_eviction(blocks, places, remaining))
            for batch in blocks.batches(dram.find(blocks, lacking, remaining), staging.BATCH_BYTES):
                self._writeback.copy_to_disk(dram, blocks, batch, remaining)


def _refusal(txn: Transaction, store: Dram | Disk, chains: Sequence[Chain]) -> str | None:
    needed, most = 0, tables.counter(txn, "capacity") // pins.SHARE
    for access, places in chains:
        blocks = _forms(store, access.blocks)[0]
        needed += (len(places) - len(pins.only_pinned(txn, search.find(txn, blocks, places)))) * blocks.slot
    if needed and (pinned := pins.pinned_bytes(txn)) + needed > most:
        return "it needs {}, and pins have {} of the {} that they may take".format(
            *map(units.size, (needed, pinned, most))
        )
    return None


def _forms(store: Dram | Disk, blocks: Blocks) -> list[Blocks]:
    return store.forms(blocks) if isinstance(store, Disk) else [blocks]


def _name(store: Dram | Disk) -> str:
    return "dram" if isinstance(store, Dram) else "disk"
