"""Measures how fast the engine computes prompts and each tier loads them, to tell which would be sooner.

That choice leans toward loading: a load's time is estimated from below, and a recompute's from above. The time that
a hit has saved is estimated from below.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

_AGREEING = 3  # how many measurements an estimate needs, so that a cold start or a hiccup decides nothing
_STEPS_KEPT = 5
_LOADS_KEPT = 8
# A hit is declined only if its load would take this many times as long as a recompute, and these seconds more.
_MARGIN = 1.5
_MARGIN_SECONDS = 0.02
# A slow tier is tried again after these seconds, or after this many times the load's time if that is longer.
_PROBE_SECONDS = 5.0
_PROBE_RATIO = 10


class PrefillSpeed:
    """Times the engine's steps that compute prompts.

    `in_flight` is how many steps can be under way at once, and `hidden_size` is the model's.
    """

    def __init__(self, in_flight: int, hidden_size: int) -> None:
        # At this position, a transformer's attention takes as many operations as all the rest of a token.
        self._doubles_at = 6 * max(1, hidden_size)
        self._steps: deque[tuple[float, float]] = deque(maxlen=in_flight)  # the time of planning, and the work
        self._last_ended = -math.inf
        self._rates: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_STEPS_KEPT))
        self._latest_work: dict[int, float] = {}  # by the same size classes

    def work(self, start: int, end: int) -> float:
        """Return the cost of computing tokens `start` to `end`, in units of a token at the start of a prompt."""
        return (end - start) * (1 + (start + end) / 2 / self._doubles_at)

    def begin_step(self, work: float) -> None:
        self._steps.append((time.monotonic(), work))

    def end_step(self) -> None:
        """Record that the oldest step under way has ended."""
        if self._steps:
            (planned, work), now = self._steps.popleft(), time.monotonic()
            if work:
                size = int(work).bit_length()
                self._rates[size].append((now - max(planned, self._last_ended)) / work)
                self._latest_work[size] = work
            self._last_ended = now

    def seconds(self, work: float) -> float:
        """Return how long `work` would take, or infinity before enough steps have been timed.

        A step's time includes its fixed cost and its decoding. The size with the best rate has the least of those.
        """
        rates = [statistics.median(rates) for rates in self._rates.values() if len(rates) >= _AGREEING]
        return work * min(rates) if rates else math.inf

    def least_seconds(self, tokens: int, chunk: int) -> float:
        """Return a low estimate of the time for `tokens`, or 0 before enough steps have been timed.

        A small step's time is mostly its fixed cost, so its rate says nothing about longer prompts. The rate is applied
        beyond the largest timed steps only if those were about as large as `chunk`, the most that a step computes.
        """
        if not (sizes := [size for size, rates in self._rates.items() if len(rates) >= _AGREEING]):
            return 0.0
        largest = self._latest_work[max(sizes)]
        return self.seconds(tokens if 2 * largest >= chunk else min(tokens, largest))


class _Load(NamedTuple):
    tokens: int
    seconds: float

    def least_for(self, tokens: int) -> float:
        """Return the least time that this implies for `tokens`, however much of it was the call's fixed cost."""
        return self.seconds * min(1, tokens / self.tokens)


class LoadSpeeds:
    """Keeps each tier's latest loads. A load's tokens include those that were queued before it on its tier."""

    def __init__(self) -> None:
        self._loads: dict[str, list[_Load]] = {}
        self._measured_at: dict[str, float] = {}

    def record(self, tier: str, tokens: int, seconds: float) -> None:
        """Add a load, and forget the earlier ones that it shows to be out of date by being much faster."""
        kept = [load for load in self._loads.get(tier, ()) if load.least_for(tokens) <= 2 * seconds]
        self._loads[tier] = [*kept, _Load(tokens, seconds)][-_LOADS_KEPT:]
        self._measured_at[tier] = time.monotonic()

    def seconds(self, tier: str, tokens: int) -> float:
        """Return how long a load of `tokens` would at least take, or 0 before enough loads have been timed."""
        times = sorted(load.least_for(tokens) for load in self._loads.get(tier, ()))
        return times[-_AGREEING] if len(times) >= _AGREEING else 0.0

    def is_too_slow(self, hit: Mapping[str, int], queued: Mapping[str, int], recompute: Callable[[], float]) -> bool:
        """Return whether to decline a `hit`, given as tokens by tier like the loads that are `queued` before it.

        `recompute` gives the seconds that computing it would take. Now and then a slow hit is let through as a probe.
        """
        times = {tier: self.seconds(tier, tokens + queued.get(tier, 0)) for tier, tokens in hit.items()}
        total = sum(times.values())
        if total <= _MARGIN_SECONDS or total <= _MARGIN * recompute() + _MARGIN_SECONDS:
            return False
        slowest = max(times, key=times.__getitem__)
        age = time.monotonic() - self._measured_at[slowest]
        return bool(queued.get(slowest)) or age < max(_PROBE_SECONDS, _PROBE_RATIO * total)
