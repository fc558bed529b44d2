"""Decides when this process scans the store, so that one process does at a time and a dead one holds up nobody."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from kvconnector_files import drafts
from kvconnector_files.background import in_background
from kvconnector_files.errors import NO_ROOM, translated
from kvconnector_files.ledger import Ledger, State
from kvconnector_files.scan import HEARTBEAT, Scan
from kvconnector_files.store import Store

_SCANS_IN_LIMIT = 8  # so each pack that is written pays for looking at about this many
_PATIENCE = 3 * HEARTBEAT
_BETWEEN_LOOKS_AT_DRAFTS = 60.0  # seconds
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.25


class Scanner:
    """Runs scans on a background thread, as that of a large store takes longer than any save may."""

    def __init__(
        self, store: Store, ledger: Ledger, timeout: float, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._store, self._ledger, self._on_failure = store, ledger, on_failure
        self._lock, self._closed = threading.Lock(), threading.Event()
        # A save waits for half of `timeout`. Were that too short to take over, no short-lived process ever would.
        self._patience = min(_PATIENCE, timeout / 3)
        self._running: Future[None] | None = None
        self._heartbeat, self._heartbeat_since = (0, 0), 0.0
        self._looked_at_drafts = -math.inf
        self._outdated_scan: int | None = None

    def start_if_due(self, root: int, limit: int, now: int) -> None:
        """Start a scan well before the eviction list runs out, or if a writer has died. `now` is the file system's."""
        state = self._ledger.last
        if time.monotonic() - self._looked_at_drafts > _BETWEEN_LOOKS_AT_DRAFTS:
            self._looked_at_drafts = time.monotonic()
            with suppress(OSError):
                for name in drafts.inspect(root, now)[1]:
                    self._outdated_scan = state.scan  # only a new one can tell how much room the draft held
                    drafts.delete(root, name)
        if state.scan == self._outdated_scan or state.added - state.added_at_scan > limit // _SCANS_IN_LIMIT:
            self._start(state)

    def await_next(self, root: int, last: int, deadline: float) -> None:
        """Return once any process has finished a later scan than `last`, or at the deadline."""
        pause = _SHORTEST_POLL
        while (state := self._ledger.read(root, deadline)).scan == last and (left := deadline - time.monotonic()) > 0:
            if not (running := self._start(state)):
                time.sleep(min(pause, left))
            elif wait([running], min(_LONGEST_POLL, left)).done:
                running.result()
            pause = min(2 * pause, _LONGEST_POLL, self._patience / 4)

    def finish(self, seconds: float) -> None:
        if running := self._running:
            wait([running], seconds)

    def close(self) -> None:
        self._closed.set()

    def _start(self, state: State) -> Future[None] | None:
        """Return this process's scan, which is started unless another's shows signs of life."""
        with self._lock:
            if self._running and not self._running.done():
                return self._running
            if self._heartbeat != (heartbeat := (state.scan, state.heartbeat)):
                self._heartbeat, self._heartbeat_since = heartbeat, time.monotonic()
            if self._closed.is_set() or (state.heartbeat and time.monotonic() - self._heartbeat_since < self._patience):
                return None
            self._running = in_background(lambda: self._scan(state))
            return self._running

    def _scan(self, seen: State) -> None:
        try:
            with translated(self._store.volume), self._store.entered() as root:
                Scan(self._store, self._ledger, root, self._closed).run(seen)
        except OSError as error:
            if not (self._closed.is_set() or error.errno in NO_ROOM):
                self._on_failure(error)
            raise
