"""Describes one use of a chain, which is what an eviction policy ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Prompt(NamedTuple):
    """Identifies the calls of one engine request, and gives the number of full blocks in its prompt."""

    id: int
    blocks: int


@dataclass(frozen=True)
class Visit:
    """Describes one load's, save's or prefetch's use of a chain to the policy."""

    keys: Sequence[bytes]
    first: int  # how many blocks come before `keys[0]`
    block_tokens: int
    block_bytes: int
    windowed: bool
    prompt: Prompt | None  # None for a prompt shorter than a block
    found: int  # how many leading blocks were already stored
    is_load: bool
    is_prefetch: bool = False
    is_awaited: bool = False  # a decode instance is waiting for this save
    served: range | None = None
    """The places that the engine lacked and this tier gave it. It starts after those that the engine had, even if it
    is empty. None stands for the first `found`."""
    stored_share: float = 1.0  # of the chain's blocks; an engine may save only some of a window group's

    def bytes_of(self, blocks: int) -> int:
        """Return the memory that this many of the chain's blocks take, which is at least 1."""
        return max(1, round(blocks * self.block_bytes * self.stored_share))
