"""Transfer: what a load or a save achieved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvconnector.errors import whole_number

Reason = Literal["miss", "corrupt", "timeout", "full", "unavailable"]


@dataclass(frozen=True)
class Transfer:
    """The leading run of blocks, counted from `start`, that is now loaded or stored.

    `by_tier` gives the blocks of that run by tier. For a load it sums to `blocks`; a save counts a block in each
    tier that holds it. `reason` says why the run stopped early, and is None when it did not.
    """

    blocks: int
    tokens: int
    by_tier: dict[str, int]
    reason: Reason | None
    _tiers: tuple[tuple[str, ...], ...] = field(default=(), repr=False, compare=False)  # of each block, in order

    @classmethod
    def _of(cls, tiers: Iterable[tuple[str, ...]], block_size: int, reason: Reason | None) -> Transfer:
        run = tuple(tiers)
        by_tier: dict[str, int] = {}
        for names, blocks in Counter(run).items():
            for name in names:
                by_tier[name] = by_tier.get(name, 0) + blocks
        return cls(len(run), len(run) * block_size, by_tier, reason, run)

    def head(self, blocks: int) -> Transfer:
        """Keep the first `blocks` blocks, as after a roll-back. Each block given back leaves its own tier's count."""
        if whole_number("blocks", blocks) >= self.blocks:
            return self
        return self._of(self._tiers[:blocks], self.tokens // self.blocks, self.reason)
