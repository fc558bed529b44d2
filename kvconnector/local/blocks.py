"""The values that the two tiers of the embedded store exchange."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconnector.backend import Request
from kvconnector.base.pages import whole_pages

BATCH_BLOCKS = 2048  # the most blocks in one batch

Source = Callable[[Sequence[int], Sequence[int]], list[int]]
"""Copies the blocks at some places to some addresses and returns their checksums, as `Request.gather` does."""

Sink = Callable[[Sequence[int], Sequence[int], Sequence[int]], list[bool]]
"""Copies blocks from some addresses and says which matched their checksums, as `Request.scatter` does."""

Clock = Callable[[], float]
"""Returns the seconds that a call has left."""


def within(seconds: float, outer: Clock | None = None) -> Clock:
    """Return a clock that runs out after `seconds`, or with `outer` if that is sooner."""
    deadline = time.monotonic() + seconds
    return lambda: max(0.0, min(deadline - time.monotonic(), outer() if outer else seconds))


def clock_of(request: Request) -> Clock:
    return lambda: request.remaining


def scope_id(digest: bytes) -> int:
    """Return the number by which an index knows the scope with this digest."""
    return int.from_bytes(digest[:8], "little", signed=True)


def batch_length(block_bytes: int, most_bytes: int) -> int:
    """Return how many blocks of `block_bytes` go in a batch of `most_bytes`: from 1 to `BATCH_BLOCKS`."""
    return max(1, min(most_bytes // whole_pages(block_bytes), BATCH_BLOCKS))


class Entry(NamedTuple):
    """Where a block lies in one tier. Space that is used again gets another generation."""

    position: int
    crc: int
    generation: int


@dataclass(frozen=True)
class Blocks:
    """Blocks of one scope, by place: usually a chain."""

    scope: int
    description: str
    size: int
    windowed: bool
    keys: Sequence[bytes] = field(repr=False)
    parent_of: Callable[[int], bytes | None] = field(repr=False)
    depths: Sequence[int] = field(repr=False)

    @classmethod
    def of(cls, request: Request) -> Blocks:
        keys, first, parent = request.keys, request.first_block, request.parent
        return cls(
            scope=scope_id(request.scope),
            description=request.description,
            size=request.layout.block_bytes,
            windowed=request.layout.window is not None,
            keys=keys,
            parent_of=lambda place: keys[place - 1] if place else parent,
            depths=range(first, first + len(keys)),
        )

    @property
    def slot(self) -> int:
        """The space that one block takes."""
        return whole_pages(self.size)

    def keys_at(self, places: Sequence[int]) -> list[bytes]:
        return [self.keys[place] for place in places]

    def batches(self, places: Sequence[int], most_bytes: int = 1 << 60) -> list[Sequence[int]]:
        """Split `places` into batches of up to `most_bytes`, or of one block."""
        count = batch_length(self.size, most_bytes)
        return [places[first : first + count] for first in range(0, len(places), count)]
