"""Prefetcher: brings queued requests' blocks to DRAM and pins them, in turn."""

import secrets
import threading
import time
from collections import OrderedDict
from functools import partial

from kvconnector.backend import Request
from kvconnector.local.blocks import Blocks, clock_of
from kvconnector.local.dram import leases
from kvconnector.local.dram.ranking import Access, Verb
from kvconnector.local.dram.store import Dram
from kvconnector.local.reader import Reader
from kvconnector.local.recovery import RecoveringStore
from kvconnector.local.writeback import Writeback

_POLL_SECONDS = 0.05  # between two looks at whether a prefetch's turn has come
_MOST_LOADS = 4096


class Prefetcher:
    """The core runs one prefetch at a time, so one that waits for room keeps the later ones behind it."""

    def __init__(self, dram: RecoveringStore[Dram], reader: Reader, writeback: Writeback) -> None:
        self._dram, self._reader, self._writeback = dram, reader, writeback
        self._load_ended: OrderedDict[int, float] = OrderedDict()  # by request id, oldest first
        self._noting = threading.Lock()

    def note_load(self, access: Access) -> None:
        """A load ends the pins that it finds in the index. This ends a hint that it has overtaken."""
        with self._noting:
            self._load_ended[access.request_id] = time.monotonic()
            self._load_ended.move_to_end(access.request_id)
            if len(self._load_ended) > _MOST_LOADS:
                self._load_ended.popitem(last=False)

    def prefetch(self, request: Request) -> None:
        hint, access = request.hint, Access.of(request, Verb.PREFETCH)
        assert hint is not None

        def remaining() -> float:
            overtaken = self._load_ended.get(access.request_id, hint.created) > hint.created
            return 0.0 if overtaken else request.remaining

        lease = leases.Lease(secrets.randbits(62), access.request_id, leases.now() + int(1000 * request.remaining))
        try:
            chosen = None
            while (
                self._dram.enabled and remaining() and (chosen := self._places_to_lease(request, access.blocks)) is None
            ):
                time.sleep(_POLL_SECONDS)
            for places in access.blocks.batches(chosen or ()):
                in_dram = self._dram.find(access.blocks, places, remaining)
                self._reader.read_disk(request, access, [place for place in places if place not in in_dram], None)
                entries = list(self._dram.find(access.blocks, places, remaining).values())
                if entries and remaining():
                    self._dram.attempt(
                        partial(Dram.add_lease, lease=lease, entries=entries, remaining=remaining), remaining
                    )
        finally:
            request.on_withdrawal(lambda: self._withdraw(lease))
            if not remaining():
                self._withdraw(lease)

    def _places_to_lease(self, request: Request, blocks: Blocks) -> list[int] | None:
        """Return the places to pin, or None while the pins of earlier requests leave too little room."""
        remaining, hint, layout = clock_of(request), request.hint, request.layout
        assert hint is not None
        window_blocks = -(-(layout.window or 0) // layout.block_size)
        located = list(self._reader.locate(request, blocks))
        places = sorted(place for batch in located for tier in batch for place in tier)[-window_blocks:]
        held = [entry for in_dram, _ in located for entry in in_dram.values()]
        ask = partial(Dram.lease_budget, held=held, remaining=remaining)
        if not (budget := self._dram.attempt(ask, remaining) if places else None):
            return []
        # A request needs every shard and group. The first waits for room for them all, and the others take theirs.
        cost = blocks.slot * (1 if blocks.windowed else hint.token_bytes / (layout.block_bytes / layout.block_size))
        count = min(len(places), int(budget.total / cost))
        if request.scope == hint.first_scope and count * cost > budget.free:
            return None
        return places[: min(count, budget.free // blocks.slot)]

    def _withdraw(self, lease: leases.Lease) -> None:
        if dram := self._dram.opened:
            dram.withdraw_lease(lease)
            self._writeback.wake()
