"""Looks one request's prefix up in the background, so that the scheduler can poll for the answer."""

from __future__ import annotations

import time
from concurrent.futures import Future, wait

import kvconnector as kvc
from kvconnector_vllm.common.metrics import EventBuffer

_POLL_SECONDS = 0.02
_FRESH_SECONDS = 0.25
_TRUSTED_SECONDS = 10.0  # for an answer that found everything, which only eviction can change


def last_cut(prefix: kvc.Prefix, stride: int, tokens: int) -> int:
    """Return the last position up to `tokens` that is a multiple of `stride`, and at which the engine can resume."""
    size = prefix.block_size
    while (allowed := prefix.reusable(tokens // size) * size // stride * stride) != tokens:
        tokens = allowed
    return tokens


class Lookup:
    """Finds how many tokens of `prefix` the engine can skip. A lookup reserves nothing, so this needs no closing."""

    def __init__(self, store: kvc.Connector, prefix: kvc.Prefix, stride: int, events: EventBuffer) -> None:
        self._store, self._prefix, self._stride, self._events = store, prefix, stride, events
        self.most = self._cut(len(prefix.keys) * prefix.block_size)
        """The most tokens that could be skipped, if every block were stored."""
        self.found: int | None = None
        """The latest answer in tokens, or None before the first."""
        self._located = kvc.Transfer(0, 0, {}, None)
        self._future: Future[kvc.Transfer] | None = None
        self._answered_at = 0.0

    @property
    def is_in_dram(self) -> bool:
        return self._located.by_tier.keys() <= {"dram"}

    def by_tier(self, start: int, end: int) -> dict[str, int]:
        """Return how many of the found tokens from `start` to `end` lie in each tier."""
        size = self._prefix.block_size
        before, through = (self._located.head(tokens // size).by_tier for tokens in (start, end))
        return {tier: more * size for tier, blocks in through.items() if (more := blocks - before.get(tier, 0))}

    def cut_before(self, tier: str) -> int:
        """Return the last cut that leaves out at least as many of the found tokens as `tier` holds."""
        return self._cut(self._located.tokens - self._located.by_tier[tier] * self._prefix.block_size)

    def _cut(self, tokens: int) -> int:
        return last_cut(self._prefix, self._stride, tokens)

    def poll(self, seconds: float = 0.0) -> int | None:
        """Return the latest answer, or None if none comes within `seconds`. The first call starts the lookup."""
        if self.found is None and self._future is None:
            self._ask(self.most)
        if self._future and seconds > 0 and self.found is None:
            wait([self._future], seconds)
        if self._future and self._future.done():
            located, self._future = self._future.result(), None
            if (cut := self._cut(located.tokens)) < located.tokens:
                self._ask(cut)  # a window group may lack what the earlier cut needs
            else:
                self.found, self._located, self._answered_at = located.tokens, located, time.monotonic()
        return self.found

    def refresh(self, *, urgent: bool = False, has_moved: bool = False) -> None:
        """Repeat the lookup if its answer is old and may have changed.

        Another request may have saved the rest of a partial hit. `has_moved` says that a prefetch was started.
        """
        if self._future is None and self._is_outdated(_POLL_SECONDS if urgent else _FRESH_SECONDS, has_moved):
            self._ask(self.most)

    def forget_if_outdated(self, *, has_moved: bool) -> None:
        """Like `refresh`, but `poll` has no answer until the new one comes. A very old full hit is checked too."""
        if self.poll() is None:
            return
        if self._is_outdated(_FRESH_SECONDS, has_moved) or time.monotonic() - self._answered_at > _TRUSTED_SECONDS:
            self.found = None

    def _is_outdated(self, seconds: float, has_moved: bool) -> bool:
        may_differ = self.found is not None and (self.found < self.most or (has_moved and not self.is_in_dram))
        return may_differ and time.monotonic() - self._answered_at > seconds

    def _ask(self, limit: int) -> None:
        # Start at block 0 even if vLLM's own cache has a hit, since the answer also says where saves must start.
        blocks = limit // self._prefix.block_size
        self._future = self._events.timed("lookup", self._store.locate_async(self._prefix, limit=blocks))
