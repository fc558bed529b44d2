"""Prefetcher: brings queued requests' blocks to DRAM and pins them, in turn."""

import secrets
import time
from functools import partial

from kvconnector.backend import Request
from kvconnector.local import pins
from kvconnector.local.blocks import Blocks, Clock, Entry, clock_of
from kvconnector.local.dram import Dram
from kvconnector.local.handle import Handle
from kvconnector.local.reader import Reader
from kvconnector.local.uses import Use
from kvconnector.local.writeback import Writeback

_TURN_SECONDS = 0.05  # between two looks at whether a prefetch's turn has come


class Prefetcher:
    """The core runs one prefetch at a time, so one that waits for room keeps the later ones behind it."""

    def __init__(self, dram: Handle[Dram], reader: Reader, writeback: Writeback) -> None:
        self._dram, self._reader, self._writeback = dram, reader, writeback

    def prefetch(self, request: Request) -> None:
        use, remaining = Use.of(request), clock_of(request)
        pin = pins.Pin(secrets.randbits(62), use.name, pins.now() + int(1000 * remaining()))
        try:
            for places in use.blocks.batches(self._await_turn(request, use.blocks)):
                in_dram = self._dram.find(use.blocks, places, remaining)
                self._reader.read_disk(request, use, [place for place in places if place not in in_dram], None)
                self._pin(pin, list(self._dram.find(use.blocks, places, remaining).values()), remaining)
        finally:
            request.on_withdrawal(lambda: self._unpin(pin))

    def _await_turn(self, request: Request, blocks: Blocks) -> list[int]:
        """Wait until earlier prefetches leave room to pin this one's stored blocks, and return those to pin."""
        remaining = clock_of(request)
        while self._dram.enabled and remaining():
            located = list(self._reader.locate(request, blocks))
            held = [entry for in_dram, _ in located for entry in in_dram.values()]
            places = sorted(place for batch in located for tier in batch for place in tier)
            if not places:
                break
            ask = partial(Dram.pinnable, blocks=blocks, held=held, wanted=len(places), remaining=remaining)
            allowed, is_due = self._dram.attempt(ask, remaining) or (0, True)
            if is_due:
                return places[len(places) - allowed :] if blocks.windowed else places[:allowed]
            time.sleep(_TURN_SECONDS)
        return []

    def _pin(self, pin: pins.Pin, entries: list[Entry], remaining: Clock) -> None:
        if entries and remaining():
            self._dram.attempt(lambda dram: dram.pin(pin, entries, remaining), remaining)

    def _unpin(self, pin: pins.Pin) -> None:
        if dram := self._dram.opened:
            dram.unpin(pin)
            self._writeback.wake()
