"""Describes a request's blocks in the form that a store indexed by tokens needs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvconnector.backend import Request

_TOKEN_LIMIT = 1 << 31  # the SDK's integer type is unknown, and a token that wrapped round would name another prompt


@dataclass(frozen=True, eq=False)
class Chain:
    """A request's blocks.

    `tokens` are the prompt's, from token 0, if they alone identify the blocks. Otherwise it is None, and only `keys`
    do.
    """

    scope: bytes
    block_size: int
    block_bytes: int
    windowed: bool
    depth: int
    keys: Sequence[bytes] = field(repr=False)
    tokens: Sequence[int] | None = field(repr=False)

    @classmethod
    def of(cls, request: Request) -> Chain:
        layout = request.layout
        windowed = layout.window is not None
        # A window group's chain has holes, and a store that matches from the first token may stop at the first one.
        tokens = None if windowed else request.token_ids
        if not tokens or max(tokens) >= _TOKEN_LIMIT:
            tokens = None
        return cls(
            request.scope, layout.block_size, layout.block_bytes, windowed, request.first_block, request.keys, tokens
        )

    def spare(self, place: int, number: int) -> Chain:
        """Return a chain of one block, whose key is spare name `number` of the block at `place`."""
        key = hashlib.sha256(b"spare" + number.to_bytes(8, "little") + self.keys[place]).digest()
        return replace(self, depth=self.depth + place, keys=[key], tokens=None)


def runs(places: Sequence[int], longest: int | None = None) -> Iterator[range]:
    """Split ascending `places` into ranges of consecutive places, each at most `longest` long."""
    first = 0
    for end in range(1, len(places) + 1):
        if end == len(places) or places[end] != places[end - 1] + 1 or end - first == longest:
            yield range(places[first], places[end - 1] + 1)
            first = end
