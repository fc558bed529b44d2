"""Prefetcher: brings queued requests' blocks to DRAM and pins them, in turn."""

import secrets
import time
from collections import deque
from functools import partial

from kvconnector.backend import Request
from kvconnector.local.blocks import Blocks, clock_of
from kvconnector.local.dram import leases
from kvconnector.local.dram.ranking import Use
from kvconnector.local.dram.store import Dram
from kvconnector.local.reader import Reader
from kvconnector.local.recovery import Handle
from kvconnector.local.writeback import Writeback

_TURN_SECONDS = 0.05  # between two looks at whether a prefetch's turn has come


class Prefetcher:
    """The core runs one prefetch at a time, so one that waits for room keeps the later ones behind it."""

    def __init__(self, dram: Handle[Dram], reader: Reader, writeback: Writeback) -> None:
        self._dram, self._reader, self._writeback = dram, reader, writeback
        self._loads: deque[tuple[int, float]] = deque(maxlen=4096)  # each one's request, and when it ended

    def note_load(self, use: Use) -> None:
        """A load ends the pins that it finds in the index. This ends a hint that it has overtaken."""
        self._loads.append((use.name, time.monotonic()))

    def prefetch(self, request: Request) -> None:
        hint, use = request.hint, Use.of(request, "prefetch")
        assert hint is not None

        def remaining() -> float:
            overtaken = any(name == use.name and ended > hint.created for name, ended in self._loads.copy())
            return 0.0 if overtaken else request.remaining

        pin = leases.Pin(secrets.randbits(62), use.name, leases.now() + int(1000 * request.remaining))
        try:
            turn = None
            while self._dram.enabled and remaining() and (turn := self._turn(request, use.blocks)) is None:
                time.sleep(_TURN_SECONDS)
            for places in use.blocks.batches(turn or ()):
                in_dram = self._dram.find(use.blocks, places, remaining)
                self._reader.read_disk(request, use, [place for place in places if place not in in_dram], None)
                entries = list(self._dram.find(use.blocks, places, remaining).values())
                if entries and remaining():
                    self._dram.attempt(partial(Dram.pin, pin=pin, entries=entries, remaining=remaining), remaining)
        finally:
            request.on_withdrawal(lambda: self._unpin(pin))
            if not remaining():
                self._unpin(pin)

    def _turn(self, request: Request, blocks: Blocks) -> list[int] | None:
        """Return the places to pin, or None while the pins of earlier requests leave too little room."""
        remaining, hint, layout = clock_of(request), request.hint, request.layout
        assert hint is not None
        window_blocks = -(-(layout.window or 0) // layout.block_size)
        located = list(self._reader.locate(request, blocks))
        places = sorted(place for batch in located for tier in batch for place in tier)[-window_blocks:]
        held = [entry for in_dram, _ in located for entry in in_dram.values()]
        ask = partial(Dram.room_to_pin, held=held, remaining=remaining)
        if not (room := self._dram.attempt(ask, remaining) if places else None):
            return []
        # A request needs every shard and group. The first waits for room for them all, and the others take theirs.
        cost = blocks.slot * (1 if blocks.windowed else hint.token_bytes / (layout.block_bytes / layout.block_size))
        count = min(len(places), int(room.whole / cost))
        if request.scope == hint.first_scope and count * cost > room.free:
            return None
        return places[: min(count, room.free // blocks.slot)]

    def _unpin(self, pin: leases.Pin) -> None:
        if dram := self._dram.opened:
            dram.unpin(pin)
            self._writeback.wake()
