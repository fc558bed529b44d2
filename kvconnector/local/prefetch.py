"""Copies the blocks of queued requests from the disk to DRAM, and leases them so that they are not evicted."""

import secrets
import threading
import time
from collections import OrderedDict
from functools import partial

import numpy as np

from kvconnector.backend import Request
from kvconnector.local.access import Access, Verb
from kvconnector.local.blocks import Blocks, Clock, clock_of, wanted_places
from kvconnector.local.dram import leases
from kvconnector.local.dram.store import Dram
from kvconnector.local.entries import Entries, among, without
from kvconnector.local.reader import Reader
from kvconnector.local.recovery import RecoveringStore
from kvconnector.local.writeback import Writeback
from kvconnector.memory.kernel import Int64s
from kvconnector.settings import Settings

_POLL_SECONDS = 0.05  # how often a waiting prefetch checks whether there is room for its lease
_MOST_LOADS = 4096


class Prefetcher:
    """Runs prefetches in order. The core sends one at a time, so one that waits for room delays the later ones."""

    def __init__(self, dram: RecoveringStore[Dram], reader: Reader, writeback: Writeback, settings: Settings) -> None:
        self._dram, self._reader, self._writeback, self._settings = dram, reader, writeback, settings
        self._load_ended: OrderedDict[int, float] = OrderedDict()  # by request id, oldest first
        self._noting = threading.Lock()

    def note_load(self, access: Access) -> None:
        """Record that a load has ended, which cancels any earlier prefetch of its request that has not finished.

        Leases that are already in the index are ended when the load's access is written there.
        """
        with self._noting:
            self._load_ended[access.request_id] = time.monotonic()
            self._load_ended.move_to_end(access.request_id)
            if len(self._load_ended) > _MOST_LOADS:
                self._load_ended.popitem(last=False)

    def prefetch(self, request: Request) -> None:
        """Wait for room in the lease budget, then bring the stored blocks of `request` to DRAM and lease them."""
        hint, access = request.hint, Access.of(request, Verb.PREFETCH, self._settings)
        assert hint is not None

        def remaining() -> float:
            overtaken = self._load_ended.get(access.request_id, hint.created) > hint.created
            return 0.0 if overtaken else request.remaining

        lease = leases.Lease(secrets.randbits(62), access.request_id, leases.now() + int(1000 * request.remaining))
        try:
            waited = False
            while self._dram.enabled and remaining():
                if chosen := self._choose(request, access.blocks, waited):
                    self._lease(access, lease, *chosen, remaining)
                    break
                time.sleep(_POLL_SECONDS * waited)
                waited = True
        finally:
            request.on_withdrawal(lambda: self._withdraw(lease))
            if not remaining():
                self._withdraw(lease)

    def _lease(self, access: Access, lease: leases.Lease, places: Int64s, known: Entries, remaining: Clock) -> None:
        for batch in access.blocks.batches(places):
            entries = known if np.array_equal(known.places, batch) else known[among(known.places, batch)]
            if len(entries) < len(batch):
                self._reader.promote(access, without(batch, entries.places), remaining)
                entries = self._dram.find(access.blocks, batch, remaining)
            if entries and remaining():
                add = partial(Dram.add_lease, lease=lease, entries=entries, remaining=remaining)
                self._dram.attempt(add, remaining)

    def _choose(self, request: Request, blocks: Blocks, exact: bool) -> tuple[Int64s, Entries] | None:
        """Return the places to lease and the entries in DRAM, or None while other leases leave too little room."""
        remaining, hint, layout = clock_of(request), request.hint, request.layout
        assert hint is not None
        window_blocks = -(-(layout.window or 0) // layout.block_size)
        places = wanted_places(request)
        held = self._dram.attempt(lambda dram: dram.find(blocks, places, remaining, to_read=False), remaining)
        if not held or len(held) < len(places):
            located = list(self._reader.locate(blocks, places, remaining, on_disk_too=request._may_read("disk")))
            places = np.sort(np.concatenate([tier.places for batch in located for tier in batch]))
            held = Entries.joined([in_dram for in_dram, _ in located])
        places = places[-window_blocks:]
        ask = partial(Dram.lease_budget, held=held, slot=blocks.slot, remaining=remaining, exact=exact)
        if not (budget := self._dram.attempt(ask, remaining) if len(places) else None):
            return places[:0], held
        # The engine needs these blocks on every shard and in every cache group. So the prefetch's first request waits
        # until there is room for all of them, and the later ones take their share without waiting.
        cost = blocks.slot * (1 if blocks.windowed else hint.token_bytes / (layout.block_bytes / layout.block_size))
        count = min(len(places), int(budget.total / cost))
        if request.scope == hint.first_scope and count * cost > budget.free:
            return None
        if not exact and count * blocks.slot > budget.free:
            return None
        return places[: min(count, budget.free // blocks.slot)], held

    def _withdraw(self, lease: leases.Lease) -> None:
        if dram := self._dram.opened:
            dram.withdraw_lease(lease)
            self._writeback.wake()
