"""Computes the prefix lengths at which a side pool can resume, under each of SGLang's hit policies.

A side pool is any host pool besides the main KV pool, such as one for a sliding window or for Mamba state.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy


def restorable(transfer: Any, keys: Sequence[str], stored: Callable[[Sequence[str]], list[bool]]) -> list[int]:
    """Return, in rising order, each number of leading `keys` after which the pool can resume.

    `transfer` is SGLang's `PoolTransfer`, which has the hit policy. `stored` says for each key whether the pool's page
    is stored. Raises `ValueError` for an unknown policy.
    """
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window, run, cuts = max(1, len(transfer.keys or ())), 0, []
        for cut, found in enumerate(stored(keys), 1):
            run = run + 1 if found else 0
            if run >= min(window, cut):
                cuts.append(cut)
        return cuts
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        step = 1
    elif transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
        step = max(1, transfer.block_pages)  # a group is stored under the key of its last page
    else:
        raise ValueError(f"kvconnector does not know the hit policy {transfer.hit_policy}")
    leading = [*stored(keys[step - 1 :: step]), False].index(False)
    return list(range(step, leading * step + 1, step))
