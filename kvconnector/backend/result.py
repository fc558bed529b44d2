"""Defines the result of a load or a save."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvconnector.base.errors import whole_number

Reason = Literal["miss", "corrupt", "timeout", "full", "unavailable"]
Run = tuple[tuple[str, ...], int]  # some tiers, and how many consecutive blocks lie in them


@dataclass(frozen=True)
class Transfer:
    """How many consecutive blocks, counted from the call's `start`, are now loaded or stored.

    `by_tier` counts those blocks by tier. For a load it sums to `blocks`, while a save counts a block in each tier that
    holds it. `reason` says why the call stopped early, and is None if it did not.
    """

    blocks: int
    tokens: int
    by_tier: dict[str, int]
    reason: Reason | None
    _runs: tuple[Run, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def _of(cls, runs: Iterable[Run], block_size: int, reason: Reason | None) -> Transfer:
        kept = tuple(run for run in runs if run[1] > 0)
        by_tier: dict[str, int] = {}
        for names, count in kept:
            for name in names:
                by_tier[name] = by_tier.get(name, 0) + count
        blocks = sum(count for _, count in kept)
        return cls(blocks, blocks * block_size, by_tier, reason, kept)

    def head(self, blocks: int) -> Transfer:
        """Return the result for only the first `blocks` blocks, with the counts in `by_tier` reduced to match."""
        if whole_number("blocks", blocks) >= self.blocks:
            return self
        starts = itertools.accumulate((count for _, count in self._runs), initial=0)
        runs = ((names, min(count, blocks - start)) for (names, count), start in zip(self._runs, starts, strict=False))
        return self._of(runs, self.tokens // self.blocks, self.reason)

    def __add__(self, later: Transfer) -> Transfer:
        """Join the result of a call that began where this one ended."""
        block_size = (self.tokens + later.tokens) // max(1, self.blocks + later.blocks)
        return self._of(self._runs + later._runs, block_size, later.reason)
