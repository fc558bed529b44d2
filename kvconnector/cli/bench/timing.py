"""Interleaves the timed runs, so that noise affects every contender equally."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    """One of the ways of doing something that a benchmark compares."""

    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # called before each run, and not timed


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
    """Run all `contenders` once in each round, and return each one's seconds by round, without the `warm_ups`."""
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
    """Return a contender's speed relative to the baseline named `limit`, which took `limits` in the same rounds.

    `size` is the bytes that one run moves, or None if a speed in GiB/s does not apply.
    """
    ratios = [other / own for own, other in zip(seconds, limits, strict=True)]
    typical = statistics.median(seconds)
    return Figure(shape, name, f"speed of {limit}", *_spread(ratios), typical, size and size / typical / (1 << 30))


def cost(shape: str, name: str, seconds: Sequence[float], limit: str, limits: Sequence[float]) -> Figure:
    """Return a contender's time as a multiple of `limits`, the times of the baseline `limit` in the same rounds."""
    ratios = [own / other for own, other in zip(seconds, limits, strict=True)]
    return Figure(shape, name, f"time of {limit}", *_spread(ratios), statistics.median(seconds), None)


def _spread(ratios: Sequence[float]) -> tuple[float, float, float]:
    return statistics.median(ratios), min(ratios), max(ratios)
