"""The blocks in which the core keeps its own records, beside an engine's blocks in any backend.

Their sizes are part of the stored format. The commands leave objects of these sizes out of their counts.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvconnector.backend import places
from kvconnector.backend.group_job import GroupJob
from kvconnector.keys import salts
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import Prefix
from kvconnector.keys.scope import Scope
from kvconnector.memory.cache import PagedCache

BLOCK_SIZE = 16
CLAIM_BYTES = 64
CATALOG_BYTES = 1021  # odd, so that no block made of an equally large K and V has this size
DATE_BYTES = 11  # likewise


def job(
    namespace: str, model: ModelIdentity, prefix: Prefix, rows: NDArray[np.uint8], window: int | None = None
) -> GroupJob:
    """Return a job that saves each block of `prefix` from the matching row of `rows`, or loads it there."""
    count, size = rows.shape
    regions = [(rows.ctypes.data, size, size)]
    cache = PagedCache.from_addresses(regions, BLOCK_SIZE, num_blocks=count, dtype="uint8", window=window, owner=rows)
    scope = Scope(namespace, model, None, cache.layout)
    table, prefix = np.arange(count, dtype=np.int64), replace(prefix, _salt_digest=salts.NONE)
    return GroupJob(scope, prefix, count, places.between(0, count), cache, table, is_own=True)
