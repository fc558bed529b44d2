"""Shows the room and the evictions of the stores on vLLM's /metrics endpoint.

The API server reads the stores itself. An engine reports only when it takes a step, so an idle one would show a shared
store as it was at its last request.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Histogram, Metric

from kvconnector.backend import StoreMetrics
from kvconnector.settings import Settings

_READ_EVERY = 2.0
_INFO = "store_info"


class StoreMirror:
    """Copies `StoreMetrics` into metrics of vLLM's own classes, until it is garbage collected.

    A registered collector would be simpler, but is not seen with several API servers or under Ray.
    `make` takes a type, a name, a meaning and label names. `shared` are the values of the labels that it puts first.
    """

    def __init__(self, settings: Settings, make: Callable[..., Any], shared: list[object]) -> None:
        self._source, self._shared = StoreMetrics(settings), shared
        self._metrics: dict[str, Any] = {}
        for family in self._source.describe():
            labels = tuple(label for label in family.samples[0].labels if label != "le")
            bounds = [float(sample.labels["le"]) for sample in family.samples if "le" in sample.labels]
            name, options = _name(family), {"buckets": bounds[:-1]} if bounds else {}
            self._metrics[name] = make(family.type, name, family.documentation, labels, **options)
        self._totals: dict[tuple[str, ...], float] = {}
        self._gauges: dict[tuple[str, ...], Any] = {}
        threading.Thread(target=_follow, args=[weakref.ref(self)], name="kvconnector-metrics", daemon=True).start()

    def refresh(self) -> None:
        gone, self._gauges = self._gauges, {}
        for family in self._source.collect():
            name = _name(family)
            if family.type == "histogram":
                for tier in {sample.labels["tier"] for sample in family.samples}:
                    self._copy_histogram(name, family, tier)
                continue
            for sample in family.samples:
                key = (name, *sample.labels.values())
                series = self._metrics[name].labels(*self._shared, *key[1:])
                if family.type == "counter":
                    series.inc(self._growth(key, sample.value))
                else:
                    series.set(sample.value)
                    self._gauges[key] = series
        # With several API servers a series cannot be removed.
        for key in gone.keys() - self._gauges.keys():
            gone[key].set(0 if key[0] == _INFO else math.nan)

    def _copy_histogram(self, name: str, family: Metric, tier: str) -> None:
        samples = [sample for sample in family.samples if sample.labels["tier"] == tier]
        buckets = {float(each.labels["le"]): each.value for each in samples if "le" in each.labels}
        (total,) = [sample.value for sample in samples if sample.name.endswith("_sum")]
        series = self._metrics[name].labels(*self._shared, tier)
        # `observe` takes one block at a time, which a busy store would outrun. Ray's class has no other way.
        if isinstance(series, Histogram):
            for bucket, bound, blocks in zip(series._buckets, buckets, _differences(buckets.values()), strict=True):
                bucket.inc(self._growth((name, tier, str(bound)), blocks))
            series._sum.inc(self._growth((name, tier), total))

    def _growth(self, key: tuple[str, ...], total: float) -> float:
        """Return what to add to a counter. A total that has fallen is that of a new store."""
        before, self._totals[key] = self._totals.get(key, 0), total
        return total - before if total >= before else total


def _name(family: Metric) -> str:
    return family.name.removeprefix("kvconnector_")


def _differences(totals: Iterable[float]) -> list[float]:
    totals = list(totals)
    return [total - before for before, total in zip([0, *totals], totals, strict=False)]


def _follow(reference: weakref.ref[StoreMirror]) -> None:
    while mirror := reference():
        mirror.refresh()
        del mirror
        time.sleep(_READ_EVERY)
