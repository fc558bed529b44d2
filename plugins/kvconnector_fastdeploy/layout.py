"""Form: the layout of one rank's blocks, which is known before the memory that holds them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

import kvconnector as kvc


@dataclass(frozen=True)
class Form:
    """The fields are those of `PagedCache.from_addresses`."""

    block_size: int
    dtype: str
    variant: str
    group: str
    shard: str

    def at(
        self, addresses: Sequence[int], sizes: Sequence[int], blocks: int, device: str = "cpu", owner: object = None
    ) -> kvc.PagedCache:
        """Describe `blocks` blocks whose pieces lie in dense arrays, one at each address."""
        regions = zip(addresses, sizes, sizes, strict=True)
        return kvc.PagedCache.from_addresses(regions, num_blocks=blocks, device=device, owner=owner, **asdict(self))

    def blank(self, sizes: Sequence[int]) -> kvc.PagedCache:
        """Describe one block of spare memory, to connect and look up with until FastDeploy shows its own."""
        spare = np.zeros(max(sizes), dtype=np.uint8)
        return self.at([spare.ctypes.data] * len(sizes), sizes, 1, owner=spare)
