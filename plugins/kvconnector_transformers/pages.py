"""Copies KV between a transformers cache and the store, through a small paged buffer, a few blocks at a time."""

from collections.abc import Iterator, Sequence

import torch

from kvconnector import Connector, PagedCache, Prefix, Transfer

_POOL_BYTES = 32 << 20


class Pages:
    """A paged buffer in host memory, for blocks of `block_size` tokens with the shapes and dtypes of `samples`.

    `variant` becomes part of the layout. In the methods, `kv` is the K and V of each layer for one sequence, each of
    the shape `[heads, tokens, width]`, on any device.
    """

    def __init__(self, samples: Sequence[torch.Tensor], block_size: int, variant: str) -> None:
        block_bytes = block_size * sum(sample[0, :, 0].nbytes for sample in samples)
        self._block_size, self._count = block_size, max(1, _POOL_BYTES // block_bytes)
        self._pool = [
            torch.empty(self._count, sample.shape[1], block_size, sample.shape[3], dtype=sample.dtype, device="cpu")
            for sample in samples
        ]
        self.cache = PagedCache.from_tensors(self._pool, block_size, variant=variant)

    def load(self, connector: Connector, prefix: Prefix, kv: Sequence[torch.Tensor]) -> Transfer:
        """Load the stored blocks of `prefix` into the start of `kv`, and return the total transfer."""
        total = Transfer(0, 0, {}, None)
        for start, end, table in self._rounds(0, len(prefix.keys)):
            total += (loaded := connector.load(prefix.head(end), table, start))
            for pages, tokens in self._pairs(kv, start, loaded.blocks):
                tokens.copy_(pages)
            if loaded.reason:
                break
        return total

    def save(
        self, connector: Connector, prefix: Prefix, kv: Sequence[torch.Tensor], start: int, audit: bool
    ) -> Transfer:
        """Save the blocks of `kv` from `start` on, and return the total transfer.

        With `audit`, they are first compared with the stored blocks.
        """
        total = Transfer(0, 0, {}, None)
        for first, end, table in self._rounds(start, len(prefix.keys)):
            for pages, tokens in self._pairs(kv, first, end - first):
                pages.copy_(tokens)
            total += (saved := connector.save(prefix.head(end), table, first, audit=audit))
            if saved.blocks < end - first:
                break
        return total

    def _rounds(self, start: int, end: int) -> Iterator[tuple[int, int, list[int | None]]]:
        for first in range(start, end, self._count):
            yield first, min(end, first + self._count), [*[None] * first, *range(self._count)]

    def _pairs(
        self, kv: Sequence[torch.Tensor], first: int, blocks: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size = self._block_size
        for pool, tensor in zip(self._pool, kv, strict=True) if blocks else ():
            tokens = tensor[:, first * size : (first + blocks) * size]
            yield pool[:blocks], tokens.view(len(tensor), blocks, size, -1).transpose(0, 1)
