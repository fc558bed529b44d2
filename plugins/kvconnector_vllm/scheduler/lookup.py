"""Looks one request's prefix up in the background, so that the scheduler can poll for the answer."""

from __future__ import annotations

import time
from concurrent.futures import Future, wait

import kvconnector as kvc
from kvconnector_vllm.common.metrics import EventBuffer

_POLL_SECONDS = 0.02
_FRESH_SECONDS = 0.25


class Lookup:
    """Finds how many tokens of `prefix` the engine can skip. A lookup reserves nothing, so this needs no closing."""

    def __init__(self, store: kvc.Connector, prefix: kvc.Prefix, stride: int, events: EventBuffer) -> None:
        self._store, self._prefix, self._stride, self._events = store, prefix, stride, events
        self.most = self._cut(len(prefix.keys) * prefix.block_size)
        """The most tokens that could be skipped, if every block were stored."""
        self.found: int | None = None
        """The latest answer in tokens, or None before the first."""
        self._future: Future[int] | None = None
        self._answered_at = 0.0

    def _cut(self, tokens: int) -> int:
        """Return the last position up to `tokens` at which a block ends in every group and the engine can resume."""
        size = self._prefix.block_size
        while (allowed := self._prefix.reusable(tokens // size) * size // self._stride * self._stride) != tokens:
            tokens = allowed
        return tokens

    def poll(self, seconds: float = 0.0) -> int | None:
        """Return the latest answer, or None if none comes within `seconds`. The first call starts the lookup."""
        if self.found is None and self._future is None:
            self._ask(self.most)
        if self._future and seconds > 0 and self.found is None:
            wait([self._future], seconds)
        if self._future and self._future.done():
            found, self._future = self._future.result() * self._prefix.block_size, None
            if (cut := self._cut(found)) < found:
                self._ask(cut)  # a window group may lack what the earlier cut needs
            else:
                self.found, self._answered_at = found, time.monotonic()
        return self.found

    def refresh(self, *, urgent: bool = False) -> None:
        """Repeat the lookup if its answer was partial and is old: another request may have saved the rest since."""
        age = time.monotonic() - self._answered_at
        is_short = self.found is not None and self.found < self.most
        if is_short and self._future is None and age > (_POLL_SECONDS if urgent else _FRESH_SECONDS):
            self._ask(self.most)

    def _ask(self, limit: int) -> None:
        # Start at block 0 even if vLLM's own cache has a hit, since the answer also says where saves must start.
        blocks = limit // self._prefix.block_size
        self._future = self._events.timed("lookup", self._store.lookup_async(self._prefix, limit=blocks))
