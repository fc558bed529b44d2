"""What a tier reports about its room and its evictions. The figures cover every process that uses its store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

AGE_BOUNDS = (10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)
"""The upper bounds of the buckets of evicted blocks' ages, in seconds. The `local` index stores counts by these."""


@dataclass(frozen=True)
class Evictions:
    """What a store has evicted since it was made. `by_age` and `age_seconds` leave out blocks of unknown age."""

    blocks: int
    bytes: int
    by_age: Sequence[int]  # blocks in each bucket of `AGE_BOUNDS`, and then the older ones
    age_seconds: int  # the sum over those blocks


@dataclass(frozen=True)
class Occupancy:
    """How many bytes of `capacity_bytes` the tier called `tier` uses.

    `store` is a text that is the same in all processes that share the store, and differs between stores. Metrics show
    only a digest of it.
    """

    tier: str
    store: str
    used_bytes: int
    capacity_bytes: int
    _evictions: Evictions | None = None


Reader = Callable[[], Sequence[Occupancy]]
