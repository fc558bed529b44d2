"""Reads how full the stores are and what they have evicted, without opening a backend."""

import hashlib
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from kvconnector.backend.registry import backend_class
from kvconnector.base.threads import in_background
from kvconnector.settings import Settings
from kvconnector.telemetry.logs import logger, printable
from kvconnector.telemetry.occupancy import AGE_BOUNDS, Evictions, Occupancy, Reader

_WAIT_SECONDS = 2.0


@dataclass
class Reading:
    """The tiers that answered, and why each other tier or backend gave no figures."""

    tiers: list[Occupancy] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)


class OccupancyReader:
    """Asks the tiers in KVC_BACKEND, each on a thread of its own, so that one that hangs hides no other."""

    def __init__(self, settings: Settings) -> None:
        self._lock = threading.Lock()
        self._readers: dict[str, Reader] = {}
        self._running: dict[str, Future[Sequence[Occupancy]]] = {}
        self._silent: dict[str, str] = {}
        for name in settings.backend.split(","):
            try:
                readers = dict(backend_class(name).occupancy_readers(settings))
            except Exception as error:  # noqa: BLE001 - the backend boundary
                self._silent[name] = printable(error) or type(error).__name__
                continue
            self._readers |= readers
            if not readers:
                self._silent[name] = "it cannot tell how full it is without listing its blocks"

    @property
    def has_tiers(self) -> bool:
        return bool(self._readers)

    def read(self) -> Reading:
        """Return the present figures. This never raises, and waits for at most two seconds."""
        with self._lock:
            for tier, reader in self._readers.items():
                if tier not in self._running or self._running[tier].done():
                    self._running[tier] = in_background("occupancy", reader)
            running = dict(self._running)
        wait(running.values(), _WAIT_SECONDS)
        reading = Reading(reasons=dict(self._silent))
        for tier, future in running.items():
            if not future.done():
                reading.reasons[tier] = f"it gave no answer in {_WAIT_SECONDS:g} s"
            elif error := future.exception():
                reading.reasons[tier] = printable(error) or type(error).__name__
            elif found := future.result():
                reading.tiers += found
            else:
                reading.reasons[tier] = "it has no store"
        return reading


class StoreMetrics:
    """A Prometheus collector of the room and the evictions of the stores that `settings` name.

    It needs no connector, and creates and changes nothing. The figures cover every process that uses those stores.
    """

    def __init__(self, settings: Settings) -> None:
        self._reader = OccupancyReader(settings)

    def describe(self) -> list[Metric]:
        """Return the metrics of a blank tier, which show their labels and buckets. This reads nothing."""
        return _families([Occupancy("", "", 0, 0, Evictions(0, 0, [0] * (len(AGE_BOUNDS) + 1), 0))])

    def collect(self) -> list[Metric]:
        """Read the stores, and return the metrics. A tier that has no store, fails or hangs is left out.

        This can wait for two seconds, so do not call it on an engine's thread.
        """
        reading = self._reader.read()
        for name, reason in reading.reasons.items():
            logger.debug("the metrics leave out %s: %s", name, reason)
        return _families(reading.tiers)


def _families(tiers: Iterable[Occupancy]) -> list[Metric]:
    by_tier = ["tier"]
    info = GaugeMetricFamily("kvconnector_store_info", "1 for the store that a tier is in", labels=["tier", "store"])
    used = GaugeMetricFamily("kvconnector_used_bytes", "Bytes in use in the whole store", labels=by_tier)
    capacity = GaugeMetricFamily("kvconnector_capacity_bytes", "Bytes that the store may use", labels=by_tier)
    blocks = CounterMetricFamily("kvconnector_evicted_blocks", "Blocks that any process evicted", labels=by_tier)
    size = CounterMetricFamily("kvconnector_evicted_bytes", "Bytes that any process evicted", labels=by_tier)
    ages = HistogramMetricFamily(
        "kvconnector_evicted_age_seconds",
        "Time from an evicted block's last use or, on the disk, its last write",
        labels=by_tier,
    )
    for each in tiers:
        labels = [each.tier]
        info.add_metric([each.tier, hashlib.sha256(each.store.encode(errors="replace")).hexdigest()[:12]], 1)
        used.add_metric(labels, each.used_bytes)
        capacity.add_metric(labels, each.capacity_bytes)
        if evicted := each._evictions:
            blocks.add_metric(labels, evicted.blocks)
            size.add_metric(labels, evicted.bytes)
            bounds = [*(str(float(bound)) for bound in AGE_BOUNDS), "+Inf"]
            ages.add_metric(labels, list(zip(bounds, accumulate(evicted.by_age), strict=True)), evicted.age_seconds)
    return [info, used, capacity, blocks, size, ages]
