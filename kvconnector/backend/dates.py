"""Defines the blocks that say when others were computed, in a store that records no times itself."""

from collections.abc import Sequence

import numpy as np

from kvconnector.backend import own_blocks
from kvconnector.backend.group_job import GroupJob
from kvconnector.backend.own_blocks import BLOCK_SIZE, DATE_BYTES
from kvconnector.keys.identity import ModelIdentity
from kvconnector.keys.prefix import MAX_TOKENS, Prefix
from kvconnector.memory.kernel import Int64s

MODEL = ModelIdentity("dates", name="dates of blocks")
DATE = np.dtype({"names": ["born"], "formats": ["<i8"], "itemsize": DATE_BYTES})


def job(namespace: str, stored_keys: Sequence[bytes], period: int | None = None) -> tuple[GroupJob, Int64s]:
    """Return a job for the dates of the blocks with these keys, and the times that it saves or loads.

    The layout has a window, which obliges every backend to go on past a missing date.
    """
    rows = np.zeros((len(stored_keys), DATE_BYTES), dtype=np.uint8)
    prefix = Prefix.from_hashes(stored_keys, BLOCK_SIZE, salt=None if period is None else str(period))
    return own_blocks.job(namespace, MODEL, prefix, rows, window=MAX_TOKENS), rows.view(DATE)["born"][:, 0]
