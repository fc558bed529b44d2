"""Describes the layout of one rank's blocks, which is known before FastDeploy passes the memory that holds them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

import kvconnector as kvc


@dataclass(frozen=True)
class RankLayout:
    """The arguments of `PagedCache.from_addresses` that do not depend on where the memory is."""

    block_size: int
    dtype: str
    variant: str
    group: str
    shard: str

    def at(
        self, addresses: Sequence[int], sizes: Sequence[int], blocks: int, device: str = "cpu", owner: object = None
    ) -> kvc.PagedCache:
        """Return a cache of `blocks` blocks. Each piece of a block is in a dense array at one of `addresses`.

        `sizes` gives the bytes of each piece. `owner` is kept alive for as long as the cache is.
        """
        regions = zip(addresses, sizes, sizes, strict=True)
        return kvc.PagedCache.from_addresses(regions, num_blocks=blocks, device=device, owner=owner, **asdict(self))

    def blank(self, sizes: Sequence[int]) -> kvc.PagedCache:
        """Return a cache of one unused block with pieces of `sizes`, for `connect` and lookups, which move no KV."""
        spare = np.zeros(max(sizes), dtype=np.uint8)
        return self.at([spare.ctypes.data] * len(sizes), sizes, 1, owner=spare)
