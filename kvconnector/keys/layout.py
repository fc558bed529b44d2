"""Describes how the bytes of a block are arranged: its dtypes, shapes and order in memory."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

from kvconnector.base.errors import whole_number
from kvconnector.base.lazy import cached_property
from kvconnector.keys.encoding import canonical_json

MAX_BLOCK_BYTES = 1 << 30
ENCRYPTED = "aes-gcm:"
"""With a key's id after it, the dtype of the piece that encryption adds to the end of a block."""
NO_KEY = "none"
"""The id under which the commands show unencrypted blocks to someone who has a key. It is never stored."""


class Piece(NamedTuple):
    """One tensor's share of a block."""

    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    order: tuple[int, ...]  # the axes longer than 1, outermost in memory first


@dataclass(frozen=True, repr=False)
class Layout:
    """The block format of one cache group on one shard. Get it from `PagedCache.layout`.

    Blocks are shared only between equal layouts. It can be sent to another process as JSON or by pickle.
    `PagedCache.from_tensors` describes the fields.
    """

    block_size: int
    _pieces: tuple[Piece, ...]
    variant: str = ""
    group: str = ""
    shard: str = ""
    window: int | None = None
    chunked: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_size", whole_number("block_size", self.block_size, 1))
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window, 1))
            if self.window >= 1 << 63:
                raise ValueError("window must be below 2**63, or None for a group that needs every token")
        if not isinstance(self.chunked, bool) or (self.chunked and self.window is None):
            raise ValueError(f"chunked must be False, or True with the chunk's size as window, not {self.chunked!r}")
        for name in ("variant", "group", "shard"):
            if not isinstance(getattr(self, name), str):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        if not 0 < self.block_bytes <= MAX_BLOCK_BYTES:
            raise ValueError(f"a block must hold between 1 byte and 1 GiB, not {self.block_bytes:,} bytes")

    @cached_property
    def block_bytes(self) -> int:
        """The size of one block in bytes, over all tensors."""
        return sum(piece.item_bytes * math.prod(piece.shape) for piece in self._pieces)

    @property
    def _key_id(self) -> str | None:
        """The id of the key under which blocks of this layout are encrypted, if they are."""
        last = self._pieces[-1].dtype
        return last.removeprefix(ENCRYPTED) if last.startswith(ENCRYPTED) else None

    def to_json(self) -> str:
        """Return the canonical text that keys are derived from."""
        fields = asdict(self)
        fields["pieces"] = fields.pop("_pieces")
        if not self.chunked:  # the keys of every other layout were derived without this field
            del fields["chunked"]
        return canonical_json(fields)

    @classmethod
    def from_json(cls, text: str | bytes) -> Layout:
        """Return the layout that `to_json` wrote as `text`. Raises `ValueError` for any other text."""
        try:
            fields = json.loads(text)
            listed = fields.pop("pieces")
            pieces = tuple(Piece(dtype, size, tuple(shape), tuple(order)) for dtype, size, shape, order in listed)
            return cls(_pieces=pieces, **fields)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"this text is not a layout from Layout.to_json: {error}") from None

    def __repr__(self) -> str:
        dtypes = "+".join(dict.fromkeys(piece.dtype for piece in self._pieces))
        named = {name: getattr(self, name) for name in ("variant", "group", "shard", "window", "chunked")}
        details = "".join(f", {name}={value!r}" for name, value in named.items() if value)
        return f"Layout({self.block_size} tokens in {self.block_bytes} bytes of {dtypes}{details})"
