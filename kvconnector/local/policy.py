"""The eviction policy: least recently used, and within one use the blocks that are worth least first."""

_DEPTHS = 1 << 24


def rank(tick: int, depth: int, windowed: bool) -> int:
    """Rank a block used at `tick`. The lowest rank is evicted first.

    A block is useless without those before it, so a chain's tail goes first. A window or a state needs only the
    blocks before the cut, so there the head does.
    """
    return tick * _DEPTHS + (depth if windowed else _DEPTHS - 1 - depth)


def lowest_rank(tick: int) -> int:
    """Return the rank below which a save at `tick` may evict, which spares its own chain."""
    return tick * _DEPTHS
