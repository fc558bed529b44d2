"""Lists the block shapes of some well-known models, at 16 tokens a block."""

from typing import NamedTuple

BLOCK_SIZE = 16


class Shape(NamedTuple):
    """A block of `pieces` separate runs of memory, such as the K and V of each layer, of `piece_bytes` each."""

    pieces: int
    piece_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.pieces * self.piece_bytes


SHAPES = {
    "llama3-8b": Shape(64, 32 << 10),
    "llama3-70b-tp8": Shape(160, 4 << 10),
    "deepseek-mla": Shape(61, 18 << 10),
}
