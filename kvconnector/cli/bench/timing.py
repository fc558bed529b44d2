"""Times contenders in turn, so that a machine's moods reach them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # before each run, off the clock


@dataclass(frozen=True)
class Figure:
    """The median and the range of a ratio over the rounds."""

    shape: str
    name: str
    ratio_of: str
    median: float
    low: float
    high: float
    seconds: float
    gib_per_second: float | None


def time_interleaved(contenders: Mapping[str, Contender], rounds: int, warm_ups: int = 1) -> dict[str, list[float]]:
    """Return each contender's seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_ups + rounds):
        for name, contender in contenders.items():
            contender.prepare()
            began = time.perf_counter()
            contender.run()
            seconds[name].append(time.perf_counter() - began)
    return {name: times[warm_ups:] for name, times in seconds.items()}


def speed(
    shape: str, name: str, seconds: Sequence[float], limit: str, limits: Sequence[float], size: int | None
) -> Figure:
    """Give a contender's speed as a share of the limit's, round by round."""
    ratios = [other / own for own, other in zip(seconds, limits, strict=True)]
    typical = statistics.median(seconds)
    return Figure(shape, name, f"speed of {limit}", *_spread(ratios), typical, size and size / typical / (1 << 30))


def cost(shape: str, name: str, seconds: Sequence[float], limit: str, limits: Sequence[float]) -> Figure:
    """Give a contender's time as a multiple of the limit's, round by round."""
    ratios = [own / other for own, other in zip(seconds, limits, strict=True)]
    return Figure(shape, name, f"time of {limit}", *_spread(ratios), statistics.median(seconds), None)


def _spread(ratios: Sequence[float]) -> tuple[float, float, float]:
    return statistics.median(ratios), min(ratios), max(ratios)
