"""Search: one request's question to the store, asked without ever waiting for the answer."""

from __future__ import annotations

import time
from concurrent.futures import Future, wait

import kvconnector as kvc
from kvconnector_vllm.common.metrics import Tally

_POLL_SECONDS = 0.02
_FRESH_SECONDS = 0.25


class Search:
    """Finds how many tokens of `prefix` the engine can skip. A lookup holds nothing, so a search needs no ending."""

    def __init__(self, store: kvc.Connector, prefix: kvc.Prefix, stride: int, tally: Tally) -> None:
        self._store, self._prefix, self._stride, self._tally = store, prefix, stride, tally
        self.most = self._cut(len(prefix.keys) * prefix.block_size)
        """The best answer there can be."""
        self.found: int | None = None
        """The latest answer."""
        self._future: Future[int] | None = None
        self._answered_at = 0.0

    def _cut(self, tokens: int) -> int:
        """Return the last place up to `tokens` that ends a block of every group, and where the engine can go on."""
        size = self._prefix.block_size
        while (allowed := self._prefix.reusable(tokens // size) * size // self._stride * self._stride) != tokens:
            tokens = allowed
        return tokens

    def poll(self, patience: float = 0.0) -> int | None:
        """Return the latest answer, asking the first time. Waits for it no longer than `patience` seconds."""
        if self.found is None and self._future is None:
            self._ask(self.most)
        if self._future and patience > 0 and self.found is None:
            wait([self._future], patience)
        if self._future and self._future.done():
            found, self._future = self._future.result() * self._prefix.block_size, None
            if (cut := self._cut(found)) < found:
                self._ask(cut)  # a window group may lack what the earlier cut needs
            else:
                self.found, self._answered_at = found, time.monotonic()
        return self.found

    def refresh(self, *, urgent: bool = False) -> None:
        """Ask again if the answer was short and has aged: another request may have saved the rest since."""
        age = time.monotonic() - self._answered_at
        is_short = self.found is not None and self.found < self.most
        if is_short and self._future is None and age > (_POLL_SECONDS if urgent else _FRESH_SECONDS):
            self._ask(self.most)

    def _ask(self, limit: int) -> None:
        # From block 0, whatever the engine holds: the answer also says where the request's saves have to start.
        blocks = limit // self._prefix.block_size
        self._future = self._tally.timed("lookup", self._store.lookup_async(self._prefix, limit=blocks))
