"""The clock by which blocks are dated. It is the wall clock, as processes and machines share no other."""

import time

SECOND = 1_000_000
UNKNOWN = 0
"""The time of a block that was stored without one. It counts as older than any limit."""


def now() -> int:
    """Return the Unix time in microseconds, rounded down to an even number: `local` keeps a flag in the last bit."""
    return time.time_ns() // 2000 * 2


def oldest(max_age: float | None) -> int:
    """Return the earliest time at which a block that has not expired was computed."""
    return max(UNKNOWN + 1, now() - int(max_age * SECOND)) if max_age else UNKNOWN
