"""Works out what LRU would have hit, and keeps account of how far the store is ahead of that or behind it.

LRU holds a block for as long as the distinct bytes that were used after it fit in the capacity. The history knows those
bytes, so no second cache is simulated. The account is called the credit. It is kept in the marks, so all processes
share it, and it sets how far the store may depart from LRU.
"""

from kvconnector.eviction.history import History, Mark
from kvconnector.eviction.marking import Branch
from kvconnector.eviction.visit import Visit

# The credit counts thousandths of a byte. These are thousandths of `Shadow`'s scale:
_GRACE = 25  # the store may fall this far behind before it follows LRU
_FULL_TRUST = 55  # with this much more credit than that, it follows the model in full
_MOST_CREDIT = 300  # so that old gains do not pay for a long run of losses
_MOST_DEBT = 1000  # so that old losses do not rule out the model for good
_ALLOWANCE = 2  # thousandths of each request's bytes are credited, which pays for trying the model again
_LEAST_SCALE = 24  # requests; where the capacity holds fewer, chance alone moves the credit by a large part of it


class Shadow:
    """Compares a store of `capacity` bytes with LRU, on a `history` whose requests use about `request_bytes` each."""

    def __init__(self, history: History, capacity: int, request_bytes: float) -> None:
        self._history, self._capacity = history, capacity
        self._scale = min(max(1, capacity, round(_LEAST_SCALE * request_bytes)), 1 << 50)

    def lru_hits(self, visit: Visit, known: dict[int, Mark], branch: Branch | None) -> int:
        """Return how many leading blocks of `visit` LRU would hold. In doubt, it returns more."""
        stretches = [(depth - mark.blocks, depth, mark) for depth, mark in known.items()]
        if branch:
            stretches.append((branch.start, branch.most, branch.mark))
        for start, end, mark in reversed(stretches):
            if (kept := (self._capacity - self._history.bytes_ahead_of(mark)) // visit.block_bytes) > 0:
                return min(end, start + kept)
        return 0

    def credit_after(self, visit: Visit, served: range, lru_hits: int, previous: Mark | None) -> int:
        """Return the credit after a request that was `served` these places, where LRU would have had `lru_hits`.

        `previous` is the deepest earlier mark on its chain.
        """
        credit = self._credit()
        # Once the store follows LRU, a difference is an error of the estimate, and must not keep the model out.
        if max(credit, previous.credit if previous else credit) > -_GRACE * self._scale:
            credit += 1000 * (served.stop - max(served.start, lru_hits)) * visit.block_bytes
        return self._bounded(credit + _ALLOWANCE * len(visit.keys) * visit.block_bytes)

    def trust(self) -> float:
        """Return how far the model may be followed, from 0 for LRU to 1. It is 0 if LRU's hits cannot be known."""
        if not self._history.covers(self._capacity):
            return 0.0
        return min(1.0, max(0.0, (self._credit() / self._scale + _GRACE) / _FULL_TRUST))

    def _credit(self) -> int:
        latest = self._history.latest()
        return self._bounded(latest.credit) if latest else 0

    def _bounded(self, credit: int) -> int:
        return min(max(credit, -_MOST_DEBT * self._scale), _MOST_CREDIT * self._scale)
